# yaml-language-server: $schema=../../config/schema.json
broker: ${SERVICEBUS_CONNECTION}
store: ${DATABASE_URL}
provision: none

consumers:
  payments.ledger:
    source: payments
    group: ledger
    concurrency: 12

servicebus:
  sources:
    payments.ledger:
      entity: payment-events
      subscription: ledger-service

sql:
  retention: 720h
