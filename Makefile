# Tools are installed into .tools rather than listed in go.mod, so that their
# dependencies never become the product's.
BUF_VERSION                := v1.75.0
GOLANGCI_LINT_VERSION      := v2.15.0
PROTOC_GEN_GO_VERSION      := v1.36.12
PROTOC_GEN_GO_GRPC_VERSION := v1.6.2

TOOLS := $(CURDIR)/.tools

# A stamp per version makes a changed pin reinstall its tool.
BUF           := .tools/buf@$(BUF_VERSION)
GOLANGCI_LINT := .tools/golangci-lint@$(GOLANGCI_LINT_VERSION)
GEN_GO        := .tools/protoc-gen-go@$(PROTOC_GEN_GO_VERSION)
GEN_GRPC      := .tools/protoc-gen-go-grpc@$(PROTOC_GEN_GO_GRPC_VERSION)

$(BUF):           PACKAGE := github.com/bufbuild/buf/cmd/buf
$(GOLANGCI_LINT): PACKAGE := github.com/golangci/golangci-lint/v2/cmd/golangci-lint
$(GEN_GO):        PACKAGE := google.golang.org/protobuf/cmd/protoc-gen-go
$(GEN_GRPC):      PACKAGE := google.golang.org/grpc/cmd/protoc-gen-go-grpc

RUN_BUF = cd api/proto && PATH="$(TOOLS):$$PATH" buf

# The race detector needs cgo, which Go turns off where it finds no C compiler.
RACE = $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)

# The pam tag needs cgo and PAM's headers, so it is linted only where they are.
PAM_HEADERS = $(shell echo | $$(go env CC) -E -include security/pam_appl.h - >/dev/null 2>&1 && go env CGO_ENABLED)
PAM_PACKAGE := ./internal/saltapi/eauth

.DEFAULT_GOAL := build
.PHONY: build run demo test test-pam interop faults-short faults bench lint generate check-generated tools help

build: ## Build bin/fleetpki
	go build -trimpath -o bin/fleetpki ./cmd/fleetpki

run: build ## Start an authority on loopback, with its data in .run
	bin/fleetpki serve --init --dir ./.run --listen 127.0.0.1:8140 --grpc-listen 127.0.0.1:8141

demo: build ## Take a small fleet on loopback from request to revocation
	@PATH="$(CURDIR)/bin:$$PATH" demo/demo.sh

test: ## Run the tests that need only Go
	go test $(RACE) ./...

test-pam: ## Run the login tests against the PAM library, whose headers they need
	CGO_ENABLED=1 go test -race -tags pam $(PAM_PACKAGE)

interop: ## Run the tests against the Puppet and Salt found on PATH
	go test -tags interop -count=1 -v -timeout 18m ./test/interop/...

faults-short: ## Kill, starve and damage the binary a few times
	go test -tags faults -count=1 -v ./test/faults

faults: ## The same at length, for the figures in docs/faults.md
	go test -tags faults -count=1 -v -parallel 8 -timeout 45m ./test/faults -long
	go test -timeout 30m ./test/linearizable -rounds 60 -seed 2

bench: build ## Measure the speed targets, also into bin/bench.json; BENCHFLAGS=--help lists the options
	go run ./test/bench --json bin/bench.json $(BENCHFLAGS)

lint: $(GOLANGCI_LINT) $(BUF) ## Run go vet, golangci-lint and buf lint
	go vet -tags interop,faults ./...
	.tools/golangci-lint run --build-tags interop,faults ./...
	$(if $(filter 1,$(PAM_HEADERS)),.tools/golangci-lint run --build-tags pam $(PAM_PACKAGE),@echo "no PAM headers or no cgo: the pam tag is not linted" >&2)
	$(RUN_BUF) lint

generate: $(BUF) $(GEN_GO) $(GEN_GRPC) ## Regenerate the Go code in api/proto
	$(RUN_BUF) generate

check-generated: $(BUF) $(GEN_GO) $(GEN_GRPC) ## Fail if the generated code is out of date
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(RUN_BUF) generate --output "$$fresh" && \
	if ! diff -ru -x '*.proto' -x '*_test.go' -x doc.go fleetpki "$$fresh/fleetpki"; then \
		echo "api/proto is out of date; run 'make generate' and commit the result" >&2; exit 1; \
	fi

tools: $(BUF) $(GOLANGCI_LINT) $(GEN_GO) $(GEN_GRPC) ## Install the pinned tools into .tools

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(BUF) $(GOLANGCI_LINT) $(GEN_GO) $(GEN_GRPC):
	GOBIN="$(TOOLS)" go install $(PACKAGE)@$(lastword $(subst @, ,$@))
	@rm -f $(firstword $(subst @, ,$@))@* && touch $@
