.PHONY: test lint servers-up servers-down ci bench chaos

# Starts the servers if need be, and leaves them running for the next run.
test:
	vars="$$(scripts/servers up)" && eval "$$vars" && go test -race -timeout 20m ./...

lint:
	for module in . bench; do (cd $$module && "$(CURDIR)/scripts/lint") || exit; done

servers-up:
	@scripts/servers up

servers-down:
	@scripts/servers down

ci:
	.ci/run

bench:
	cd bench && go run . $(WORKLOAD) $(ARGS)

# A million messages and 100 faults on each broker. BROKER=Kafka picks one, SEED=2 other faults.
chaos:
	vars="$$(scripts/servers up rabbitmq kafka postgres)" && eval "$$vars" && \
		SETTLE_CHAOS_MESSAGES=1000000 SETTLE_CHAOS_FAULTS=100 SETTLE_CHAOS_SEED=$(SEED) \
		go test -v -count=1 -timeout 3h -run 'TestPromisesHold/$(BROKER)' ./internal/chaos
