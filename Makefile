.PHONY: test lint servers-up servers-down ci bench

MODULES := . $(patsubst %/go.mod,%,$(wildcard bench/go.mod))

# Starts the servers if need be, and leaves them running for the next run.
test:
	vars="$$(scripts/servers up)" && eval "$$vars" && go test -race -timeout 20m ./...

lint:
	for module in $(MODULES); do (cd $$module && "$(CURDIR)/scripts/lint") || exit; done

servers-up:
	@scripts/servers up

servers-down:
	@scripts/servers down

ci:
	.ci/run

bench:
	cd bench && go run . $(WORKLOAD) $(ARGS)
