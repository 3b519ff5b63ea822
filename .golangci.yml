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
    # Within internal/, imports point down the list in docs/architecture.md. Tests may
    # reach across to wire up a whole system. A pkg is a prefix unless it ends in $.
    depguard:
      rules:
        everywhere:
          deny:
            - pkg: github.com/smallstep/certificates/authority
              desc: only step-ca's signing layer is used, not its server
        shipped-code:
          files: [$all, "!$test", "!**/test/support/**", "!**/test/bench/**"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/test/, desc: this is for tests }
        server:
          files: ["**/internal/server/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/server
            - github.com/fleetpki/fleetpki/internal/offline
            - github.com/fleetpki/fleetpki/internal/api
            - github.com/fleetpki/fleetpki/internal/authority
            - github.com/fleetpki/fleetpki/internal/state
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        offline:
          files: ["**/internal/offline/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/offline
            - github.com/fleetpki/fleetpki/internal/api
            - github.com/fleetpki/fleetpki/internal/authority
            - github.com/fleetpki/fleetpki/internal/state
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        api:
          files: ["**/internal/api/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/api
            - github.com/fleetpki/fleetpki/internal/authority
            - github.com/fleetpki/fleetpki/internal/state
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        authority:
          files: ["**/internal/authority/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/authority
            - github.com/fleetpki/fleetpki/internal/state
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        state:
          files: ["**/internal/state/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/state
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        salt:
          files: ["**/internal/salt/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/salt
            - github.com/fleetpki/fleetpki/integrations/salt
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        link:
          files: ["**/internal/link/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/link
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/api/proto
            - github.com/fleetpki/fleetpki/ca
            - github.com/fleetpki/fleetpki/keystore
            - github.com/fleetpki/fleetpki/rsax931
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: imports point down the layout }]
        base:
          files: ["**/internal/base/**", "!$test", "!**/proxy/internal/**"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/base
          deny: [{ pkg: github.com/fleetpki/fleetpki/, desc: these helpers know nothing of PKI }]
        public-rules:
          files: ["**/ca/*.go", "**/keystore/*.go", "**/rsax931/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/fleetpki/fleetpki/internal/base
            - github.com/fleetpki/fleetpki/rsax931
          deny:
            - { pkg: github.com/fleetpki/fleetpki/, desc: only base stands below the rules }
            - { pkg: net/http, desc: the rules know no transport }
            - { pkg: google.golang.org/grpc, desc: the rules know no transport }
            - { pkg: google.golang.org/protobuf, desc: the rules know no wire format }
            - { pkg: database/sql, desc: the rules know no database }
            - { pkg: go.etcd.io/bbolt, desc: the rules know no database }
            - { pkg: github.com/jackc/pgx, desc: the rules know no database }
        stores:
          files: ["**/internal/state/store/**", "**/internal/state/postgres/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/state$, desc: a store knows keys and values only }
        parts-of-the-authority:
          files: ["**/internal/authority/*/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/authority$, desc: the use cases call the parts }
        core:
          files: ["**/internal/state/**", "**/internal/authority/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/link/client$, desc: the core calls no server }
            - { pkg: github.com/fleetpki/fleetpki/internal/link/listener, desc: the core opens no port }
        without-the-authority:
          files:
            - "**/proxy/**"
            - "**/internal/api/puppetapi/**"
            - "**/internal/api/metrics/**"
            - "**/internal/cli/*/**"
            - "!$test"
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/authority, desc: frontends and clients ask over gRPC }
            - { pkg: github.com/fleetpki/fleetpki/internal/api/grpcapi, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/api/saltapi, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/offline, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/server, desc: it would bring the authority with it }
            - { pkg: github.com/fleetpki/fleetpki/internal/cli$, desc: it would bring the authority with it }
        frontend:
          files: ["**/proxy/**", "!$test"]
          deny:
            - { pkg: github.com/fleetpki/fleetpki/internal/cli, desc: the command line runs a frontend }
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
