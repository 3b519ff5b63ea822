# Tools are installed into .tools rather than listed in go.mod, so that their
# dependencies never become the product's. Keep the first two at versions that
# conda-forge has: .ci/run takes them from there.
BUF_VERSION                := v1.66.0
GOLANGCI_LINT_VERSION      := v2.12.2
NFPM_VERSION               := v2.48.0
PROTOC_GEN_GO_VERSION      := v1.36.12
PROTOC_GEN_GO_GRPC_VERSION := v1.6.2
UMOCI_VERSION              := v0.6.0
# These check the Salt extension. They come from conda-forge, or else from pip.
RUFF_VERSION               := 0.16.9
MYPY_VERSION               := 2.3.0

TOOLS := $(CURDIR)/.tools

# A stamp per version makes a changed pin reinstall its tool.
BUF           := .tools/buf@$(BUF_VERSION)
GOLANGCI_LINT := .tools/golangci-lint@$(GOLANGCI_LINT_VERSION)
GEN_GO        := .tools/protoc-gen-go@$(PROTOC_GEN_GO_VERSION)
GEN_GRPC      := .tools/protoc-gen-go-grpc@$(PROTOC_GEN_GO_GRPC_VERSION)
PINNED_NFPM   := .tools/nfpm@$(NFPM_VERSION)
PINNED_UMOCI  := .tools/umoci@$(UMOCI_VERSION)
PYTHON_LINT   := .tools/python@$(RUFF_VERSION)+$(MYPY_VERSION)

$(BUF):           PACKAGE := github.com/bufbuild/buf/cmd/buf
$(GOLANGCI_LINT): PACKAGE := github.com/golangci/golangci-lint/v2/cmd/golangci-lint
$(GEN_GO):        PACKAGE := google.golang.org/protobuf/cmd/protoc-gen-go
$(GEN_GRPC):      PACKAGE := google.golang.org/grpc/cmd/protoc-gen-go-grpc
$(PINNED_NFPM):   PACKAGE := github.com/goreleaser/nfpm/v2/cmd/nfpm

# Go takes the version from Git itself (-buildvcs=auto, which GOFLAGS may have turned off),
# except in a linked work tree, where .git is a file.
GIT_VERSION = $(shell git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null || \
	TZ=UTC git log -1 --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=v0.0.0-%cd-%h)$(if $(shell git status --porcelain),+dirty)
RELEASE := $(if $(shell test -f .git && echo linked),$(GIT_VERSION))
STAMP   := -X github.com/fleetpki/fleetpki/internal/base/version.release=$(RELEASE)

# What `make dist` builds, and where. NFPM and UMOCI replace the pinned tools, by an absolute path or a name on PATH.
FORMATS   := deb rpm
PLATFORMS := linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64
IMAGES    := $(filter linux/%,$(PLATFORMS))
DIST      := dist
NFPM      ?=
NEED_NFPM := $(if $(NFPM),,$(if $(FORMATS),$(PINNED_NFPM)))
UMOCI      ?=
NEED_UMOCI := $(if $(UMOCI),,$(if $(IMAGES),$(PINNED_UMOCI)))
# The CAs that an image trusts. The system's own bundle would bring along those that were added to this machine.
IMAGE_ROOTS := /usr/share/ca-certificates/mozilla/*.crt

# The linter's cache stores absolute paths, so results from another checkout of the same
# code would come back without their exclusions. Each checkout therefore has its own.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache

RUN_BUF = cd api/proto && PATH="$(TOOLS):$$PATH" buf

# Watching these inner loops would make RSA and passphrases many times slower.
ARITHMETIC := crypto/internal/fips140/bigmod crypto/internal/fips140/nistec/fiat golang.org/x/crypto/scrypt golang.org/x/crypto/blowfish
RACE_FLAGS := -race $(ARITHMETIC:%=-gcflags=%=-race=false)
# The race detector needs cgo, which Go turns off where it finds no C compiler.
RACE = $(if $(filter 1,$(shell go env CGO_ENABLED)),$(RACE_FLAGS))

# The pam tag needs cgo and PAM's headers, so it is linted only where they are.
PAM_HEADERS = $(shell echo | $$(go env CC) -E -include security/pam_appl.h - >/dev/null 2>&1 && go env CGO_ENABLED)
PAM_PACKAGE := ./internal/api/saltapi/login

.DEFAULT_GOAL := build
.PHONY: build dist manual reference run demo test test-pam interop deployments faults-short faults fuzz bench lint lint-python lint-puppet generate check-generated tools help

build: ## Build bin/fleetpki
	go build -trimpath -buildvcs=auto -ldflags '$(STAMP)' -o bin/fleetpki ./cmd/fleetpki

dist: $(NEED_NFPM) $(NEED_UMOCI) ## Build packages, static archives and OCI images into dist; FORMATS, PLATFORMS and IMAGES narrow them
	FORMATS="$(FORMATS)" PLATFORMS="$(PLATFORMS)" DIST="$(DIST)" STAMP="$(STAMP)" \
	IMAGES="$(IMAGES)" IMAGE_ROOTS="$(IMAGE_ROOTS)" UMOCI="$(or $(UMOCI),$(TOOLS)/umoci)" \
	NFPM="$(or $(NFPM),$(TOOLS)/nfpm)" PAM_HEADERS="$(PAM_HEADERS)" packaging/dist.sh

PORT := 8140
run: build ## Start an authority on loopback, with its data in .run; PORT is for agents
	bin/fleetpki serve --init --dir ./.run --listen 127.0.0.1:$(PORT) --grpc-listen 127.0.0.1:8141

demo: build ## Take a small fleet on loopback from request to revocation
	@PATH="$(CURDIR)/bin:$$PATH" demo/demo.sh

# Many tests spend their time waiting, so more of them run at once than there are cores.
test: ## Run the tests that need only Go; ALL=1 adds the slow ones, PostgreSQL and the race detector
	@go run ./test/summary $(if $(ALL),$(RACE),-short) -parallel 6 -timeout 20m ./...

test-pam: ## Run the login tests against the PAM library, whose headers they need
	CGO_ENABLED=1 go test $(RACE_FLAGS) -tags pam $(PAM_PACKAGE)

interop: $(NEED_NFPM) ## Run the tests against the Puppet and Salt found on PATH
	go test -tags interop -count=1 -v -timeout 25m ./test/interop/...

deployments: $(NEED_NFPM) $(NEED_UMOCI) ## Deploy on throwaway machines, by hand and with Puppet, Salt and Helm; needs root
	FLEETPKI_INTEROP_DEPLOY=1 go test -tags interop -count=1 -v -timeout 60m -run '^TestDeploy' ./test/interop

faults-short: ## Kill, starve and damage the binary a few times
	go test -tags faults -count=1 -v ./test/faults

SEED := 1
faults: ## The same at length; SEED chooses the mixed run's faults
	go test -tags faults -count=1 -v -parallel 8 -timeout 45m ./test/faults -long -skip TestMixedFaults
	go test -tags faults -count=1 -v -timeout 45m ./test/faults -long -run TestMixedFaults -seed $(SEED)
	go test -count=1 ./internal/authority -run TestEachCommitFails -long
	go test -timeout 30m ./test/linearizable -rounds 60 -seed 2

FUZZTIME := 10m
fuzz: ## Run each fuzz target for FUZZTIME
	@git grep '^func Fuzz' -- '*_test.go' | sed -E 's|^(.*)/[^/]*:func ([A-Za-z0-9]+).*|./\1 \2|' | while read -r package target; do \
		go test "$$package" -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) || exit; \
	done

bench: build ## Measure the speed targets, also into bin/bench.json; BENCHFLAGS=--help lists the options
	go run ./test/bench --json bin/bench.json $(BENCHFLAGS)

lint-python: $(PYTHON_LINT) ## Run ruff and mypy on the Salt extension
	cd integrations/salt && PATH="$(TOOLS)/python/bin:$$PATH" && ruff check && ruff format --diff && mypy

lint-puppet: ## Run Puppet's parser and puppet-lint on the Puppet module, if both are on PATH
	@cd integrations/puppet && if command -v puppet >/dev/null && command -v puppet-lint >/dev/null; then set -ex; \
		puppet parser validate --strict=error manifests types functions; puppet epp validate templates/*; puppet-lint --relative --fail-on-warnings .; \
	else echo "no puppet or no puppet-lint: the Puppet module is not linted" >&2; fi

lint: lint-python lint-puppet $(GOLANGCI_LINT) $(BUF) ## Run those, go vet, golangci-lint and buf lint
	go vet -tags interop,faults ./...
	.tools/golangci-lint run --build-tags interop,faults ./...
	$(if $(filter 1,$(PAM_HEADERS)),.tools/golangci-lint run --build-tags pam $(PAM_PACKAGE),@echo "no PAM headers or no cgo: the pam tag is not linted" >&2)
	$(RUN_BUF) lint

manual: build ## Write the man pages, completions and reference into bin/manual
	rm -rf bin/manual && bin/fleetpki manual bin/manual

reference: manual ## Regenerate docs/reference.md
	cp bin/manual/reference.md docs/reference.md

generate: reference $(BUF) $(GEN_GO) $(GEN_GRPC) ## Regenerate all that, and the Go code in api/proto
	$(RUN_BUF) generate

check-generated: manual $(BUF) $(GEN_GO) $(GEN_GRPC) ## Fail if the reference or the generated code is out of date
	@diff -u docs/reference.md bin/manual/reference.md || \
		{ echo "docs/reference.md is out of date; run 'make reference' and commit the result" >&2; exit 1; }
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(RUN_BUF) generate --output "$$fresh" && \
	if ! diff -ru -x '*.proto' -x '*_test.go' -x doc.go fleetpki "$$fresh/fleetpki"; then \
		echo "api/proto is out of date; run 'make generate' and commit the result" >&2; exit 1; \
	fi

tools: $(BUF) $(GOLANGCI_LINT) $(GEN_GO) $(GEN_GRPC) $(PINNED_NFPM) $(PINNED_UMOCI) $(PYTHON_LINT) ## Install the pinned tools into .tools

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(BUF) $(GOLANGCI_LINT) $(GEN_GO) $(GEN_GRPC) $(PINNED_NFPM):
	GOBIN="$(TOOLS)" go install $(PACKAGE)@$(lastword $(subst @, ,$@))
	@rm -f $(firstword $(subst @, ,$@))@* && touch $@

# Its go.mod has a replace directive, which `go install` takes only from inside the module.
$(PINNED_UMOCI): MODULE := github.com/opencontainers/umoci@$(UMOCI_VERSION)
$(PINNED_UMOCI):
	go mod download $(MODULE)
	GOBIN="$(TOOLS)" go -C "$$(go list -m -f '{{.Dir}}' $(MODULE))" install -mod=readonly -buildvcs=false ./cmd/umoci
	@rm -f .tools/umoci@* && touch $@

$(PYTHON_LINT):
	rm -rf .tools/python .tools/python@*
	micromamba create -q -y -p "$(TOOLS)/python" -c conda-forge ruff=$(RUFF_VERSION) mypy=$(MYPY_VERSION) || \
		{ rm -rf .tools/python && python3 -m venv .tools/python && .tools/python/bin/pip install -q ruff==$(RUFF_VERSION) mypy==$(MYPY_VERSION); }
	@touch $@
