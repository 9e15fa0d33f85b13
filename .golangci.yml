version: "2"

run:
  relative-path-mode: cfg

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocritic
    - godox
    - intrange
    - makezero
    - misspell
    - modernize
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - rowserrcheck
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign

  exclusions:
    presets: [std-error-handling]
    paths: [node_modules]
    rules:
      # A test helper may take a parameter that happens to have one value so far.
      - path: _test\.go$
        linters: [unparam]
      # Examples exit with log.Fatal, as a short program would.
      - path: (^examples/|example.*_test\.go$)
        text: exitAfterDefer

  settings:
    gocritic:
      disabled-checks: [ifElseChain]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: blank-imports
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,*testing.B,testing.TB"
        - name: context-keys-type
        - name: dot-imports
        - name: error-return
        - name: error-strings
        - name: errorf
        - name: exported
          arguments: [disableStutteringCheck]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unexported-return
        - name: var-declaration

    # Imports point one way:
    #
    #   handler <- retry, idempotency, deadletter <- transport
    #           <- brokers, middleware <- worker <- config <- cmd
    #
    # Any package may import internal/. Tests and test kits may reach upward.
    depguard:
      rules:
        handler:
          list-mode: strict
          files: ["${base-path}/handler/**", "!$test"]
          allow: [$gostd, github.com/settle/settle/handler, github.com/settle/settle/internal/]
        policies:
          list-mode: lax
          files:
            - "${base-path}/retry/**"
            - "${base-path}/idempotency/**"
            - "${base-path}/deadletter/**"
            - "!**/storetest/**"
            - "!$test"
          allow:
            - github.com/settle/settle/internal/
            - github.com/settle/settle/handler
            - github.com/settle/settle/retry
            - github.com/settle/settle/idempotency
            - github.com/settle/settle/deadletter
          deny:
            - pkg: github.com/settle/settle/
              desc: retry, idempotency and deadletter sit below transport
        transport:
          list-mode: lax
          files:
            - "${base-path}/transport/*.go"
            - "!$test"
          allow:
            - github.com/settle/settle/internal/
            - github.com/settle/settle/handler
            - github.com/settle/settle/retry
            - github.com/settle/settle/idempotency$
            - github.com/settle/settle/deadletter$
          deny:
            - pkg: github.com/settle/settle/
              desc: the transport contract knows no broker, middleware or worker
        brokers:
          list-mode: lax
          files:
            - "${base-path}/transport/*/**"
            - "!**/transporttest/**"
            - "!**/servicebustest/**"
            - "!$test"
          allow:
            - github.com/settle/settle/internal/
            - github.com/settle/settle/handler
            - github.com/settle/settle/retry
            - github.com/settle/settle/idempotency$
            - github.com/settle/settle/deadletter$
            - github.com/settle/settle/transport
          deny:
            - pkg: github.com/settle/settle/
              desc: a broker only maps; it knows no middleware or worker
        middleware:
          list-mode: lax
          files:
            - "${base-path}/middleware/**"
            - "!$test"
          allow:
            - github.com/settle/settle/internal/
            - github.com/settle/settle/handler
            - github.com/settle/settle/retry
            - github.com/settle/settle/idempotency$
            - github.com/settle/settle/deadletter$
            - github.com/settle/settle/transport$
            - github.com/settle/settle/middleware
          deny:
            - pkg: github.com/settle/settle/
              desc: middleware knows no broker, store or worker
        worker:
          list-mode: lax
          files:
            - "${base-path}/worker/**"
            - "!**/workertest/**"
            - "!$test"
          allow:
            - github.com/settle/settle/internal/
            - github.com/settle/settle/handler
            - github.com/settle/settle/retry
            - github.com/settle/settle/idempotency$
            - github.com/settle/settle/deadletter$
            - github.com/settle/settle/transport$
            - github.com/settle/settle/middleware
            - github.com/settle/settle/worker
          deny:
            - pkg: github.com/settle/settle/
              desc: only config links the brokers and stores
        config:
          list-mode: lax
          files: ["${base-path}/config/**", "!$test"]
          deny:
            - pkg: github.com/settle/settle/cmd/
              desc: the command sits above config
        test-code:
          list-mode: lax
          files:
            - "!$test"
            - "!**/internal/testenv/**"
            - "!**/servicebustest/**"
            - "!**/storetest/**"
            - "!**/transporttest/**"
            - "!**/workertest/**"
            - "!${base-path}/bench/**"
          deny:
            - pkg: testing
              desc: &test-only test code must stay out of users' binaries
            - pkg: net/http/httptest
              desc: *test-only
            - pkg: github.com/google/go-cmp
              desc: *test-only
            - pkg: github.com/twmb/franz-go/pkg/kfake
              desc: *test-only
            - pkg: go.uber.org/goleak
              desc: *test-only
            - pkg: pgregory.net/rapid
              desc: *test-only
            - pkg: github.com/settle/settle/internal/testenv
              desc: *test-only
            - pkg: github.com/settle/settle/idempotency/storetest
              desc: *test-only
            - pkg: github.com/settle/settle/transport/transporttest
              desc: *test-only
            - pkg: github.com/settle/settle/transport/servicebus/servicebustest
              desc: *test-only
            - pkg: github.com/settle/settle/worker/workertest
              desc: *test-only
