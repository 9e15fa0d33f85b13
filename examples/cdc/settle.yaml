# yaml-language-server: $schema=../../config/schema.json
broker: ${KAFKA_URL}
store: ${DATABASE_URL}
provision: none

consumers:
  customers: &table
    on_exhausted: halt # a skipped change would leave the copy wrong for good
    batch:
      size: 500
      wait: 200ms
  stock: *table

kafka:
  sasl:
    mechanism: scram-sha-512
    username: ${KAFKA_USER}
    password: ${KAFKA_PASSWORD}
  sources:
    customers:
      topic: ${STAGE:-prod}.shop.customers
      group: ${STAGE:-prod}.warehouse
      dead_letter_topic: ${STAGE:-prod}.warehouse.dlq
    stock:
      topic: ${STAGE:-prod}.shop.stock
      group: ${STAGE:-prod}.warehouse
      dead_letter_topic: ${STAGE:-prod}.warehouse.dlq
