# yaml-language-server: $schema=../../config/schema.json
broker: ${RABBITMQ_URL}
provision: none

consumers:
  emails:
    concurrency: 4
    rate: 20 # the API's limit, divided by the number of replicas
    timeout: 30s
    retry:
      max_attempts: 5
      mode: in_place # there are no retry queues

rabbitmq:
  sources:
    emails:
      queue: ${STAGE:-prod}.notifications.email
      dead_letter:
        exchange: ${STAGE:-prod}.platform.dlx
        routing_key: dead.email
        queue: ${STAGE:-prod}.platform.dead
