version: "2"

run:
  timeout: 10m
  # `make lint` runs again with the pam tag, which needs headers that not every machine has.
  build-tags: [interop, faults]

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocognit
    - gocritic
    - gosec
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - sloglint
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign

  settings:
    # Imports point one way: cmd, transports, authority, state, store, with the
    # rules at the bottom. Tests may reach across to wire up a whole system.
    # A pkg is a prefix unless it ends in $.
    depguard:
      rules:
        everywhere:
          deny:
            - pkg: github.com/smallstep/certificates/authority
              desc: only step-ca's signing layer is used, not its server
        rules-know-no-transport-or-database:
          files: ["**/ca/*.go", "**/keystore/*.go", "**/rsax931/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/durable
            - github.com/fleetpki/fleetpki/internal/errkind
            - github.com/fleetpki/fleetpki/internal/hexdigest
            - github.com/fleetpki/fleetpki/internal/subprocess
            - github.com/fleetpki/fleetpki/internal/textfile
            - github.com/fleetpki/fleetpki/rsax931
          deny:
            - { pkg: github.com/fleetpki/fleetpki/, desc: the rules are the bottom layer }
            - { pkg: net/http, desc: the rules know no transport }
            - { pkg: google.golang.org/grpc, desc: the rules know no transport }
            - { pkg: google.golang.org/protobuf, desc: the rules know no wire format }
            - { pkg: database/sql, desc: the rules know no database }
            - { pkg: go.etcd.io/bbolt, desc: the rules know no database }
            - { pkg: github.com/jackc/pgx, desc: the rules know no database }
        store-is-below-state:
          files: ["**/internal/store/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/state, desc: the store knows keys and values only }
        core-is-below-transports:
          files: ["**/internal/store/**", "**/internal/state/**", "**/internal/authority/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/client$, desc: the core calls no server }
            - { pkg: github.com/fleetpki/fleetpki/internal/listener, desc: the core opens no port }
            - { pkg: github.com/fleetpki/fleetpki/internal/grpcapi, desc: transports call the core }
            - { pkg: github.com/fleetpki/fleetpki/internal/puppetapi, desc: transports call the core }
            - { pkg: github.com/fleetpki/fleetpki/internal/saltapi, desc: transports call the core }
        only-the-authority-decides:
          files:
            - $all
            - "!$test"
            - "!**/cmd/fleetpki/**"
            - "!**/internal/authority/**"
            - "!**/internal/fleettest/**"
            - "!**/internal/grpcapi/**"
            - "!**/internal/saltapi/**"
            - "!**/internal/server/**"
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/authority, desc: frontends and commands ask over gRPC }
            - { pkg: github.com/fleetpki/fleetpki/internal/custody, desc: only the authority holds a signing key }
            - { pkg: github.com/fleetpki/fleetpki/internal/grpcapi, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/saltapi, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/server$, desc: it would bring the authority with it }
        formats-are-below-the-core:
          files:
            - "**/internal/backup/**"
            - "**/internal/cadir/**"
            - "**/internal/custody/**"
            - "**/internal/outsideca/**"
            - "**/internal/saltconfig/**"
            - "**/internal/saltwire/**"
            - "**/internal/servercert/**"
            - "**/internal/token/**"
            - "!$test"
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/client$, desc: keys and file formats call no server }
            - { pkg: github.com/fleetpki/fleetpki/internal/listener, desc: keys and file formats serve nothing }
            - { pkg: github.com/fleetpki/fleetpki/internal/puppetapi, desc: keys and file formats serve nothing }
        only-the-command-imports-the-top:
          files: [$all, "!$test", "!**/cmd/fleetpki/**", "!**/internal/doctor/**", "!**/proxy/**"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/bootstrap, desc: this is the work of one command }
            - { pkg: github.com/fleetpki/fleetpki/internal/console, desc: this is the work of one command }
            - { pkg: github.com/fleetpki/fleetpki/internal/doctor, desc: this is the work of one command }
            - { pkg: github.com/fleetpki/fleetpki/internal/saltmove, desc: this is the work of one command }
            - { pkg: github.com/fleetpki/fleetpki/proxy, desc: only the command runs a frontend }
        only-wiring-imports-metrics:
          files: [$all, "!$test", "!**/cmd/fleetpki/**", "!**/internal/server/**", "!**/proxy/*.go"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/metrics, desc: what is measured does not know of it }
    gocognit:
      min-complexity: 30
    gosec:
      excludes:
        - G104 # errcheck reports these
        - G304 # reading the files that an operator names is the job
    nolintlint:
      require-explanation: true
      require-specific: true

  exclusions:
    generated: strict
    presets: [std-error-handling]
    rules:
      # Tests run real programs and make weak keys and loose files on purpose.
      - path: _test\.go$
        linters: [gosec]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/fleetpki/fleetpki]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
