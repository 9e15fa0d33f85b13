# yaml-language-server: $schema=../../../config/schema.json
provision: all

consumers:
  jobs:
    source: ${SOURCE}
    group: ${SOURCE}
    retry:
      max_attempts: 3
      initial: 10ms
      mode: broker

rabbitmq:
  connection_name: portable
kafka:
  client_id: portable
  commit_interval: 100ms
servicebus:
  websockets: false
