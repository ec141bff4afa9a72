# Profiles: rabbitmq, pulsar, replication, relay, test. See docs/testing.md.
name: fedbus

x-rabbitmq: &rabbitmq
  image: rabbitmq:4.2-management
  user: rabbitmq  # A health check run as root could create the Erlang cookie first, unreadable to the server.
  environment:  # `guest` may log in only from the broker's own host.
    RABBITMQ_DEFAULT_USER: fed
    RABBITMQ_DEFAULT_PASS: fedbus
  volumes:
    - ./compose/enabled_plugins:/etc/rabbitmq/enabled_plugins:ro
  healthcheck:
    test: [CMD, rabbitmq-diagnostics, -q, check_port_listener, "5672"]
    interval: 5s
    timeout: 20s
    retries: 30

x-party: &party
  build: {context: ., target: party}
  init: true
  volumes: ["parties:/keys"]

x-on-rabbitmq: &on-rabbitmq
  <<: *party
  profiles: [rabbitmq]
  command: [fedbus, demo, --party-file, compose/rabbitmq.yaml]
  depends_on:
    rabbitmq: {condition: service_healthy}
    keys: {condition: service_completed_successfully}

x-on-pulsar: &on-pulsar
  <<: *party
  profiles: [pulsar]
  command: [fedbus, demo, --party-file, compose/pulsar.yaml]
  depends_on:
    pulsar: {condition: service_healthy}
    keys: {condition: service_completed_successfully}

x-replicated: &replicated
  <<: *party
  profiles: [replication]
  command: [fedbus, demo, --party-file, compose/replication.yaml]

x-on-relay: &on-relay
  <<: *party
  profiles: [relay]
  command: [fedbus, demo, --party-file, compose/relay.yaml]
  depends_on:
    relay: {condition: service_healthy}
    keys: {condition: service_completed_successfully}

x-settings:
  session: &session
    SESSION: ${FEDBUS_SESSION:-compose-demo}
    KEYS: /keys
  rabbitmq: &rabbitmq-settings
    <<: *session
    BROKER_URL: amqp://fed:fedbus@rabbitmq:5672
  pulsar: &pulsar-settings
    <<: *session
    BROKER_URL: pulsar://pulsar:6650
    ADMIN_URL: http://pulsar:8080
  relay: &relay-settings
    <<: *session
    BROKER_URL: https://relay:8443
    no_proxy: relay  # Docker hands its own proxy on to containers.
  routes: &routes
    <<: *session
    ROUTE_9999: amqp://fed:fedbus@rabbitmq-9999:5672
    ROUTE_10000: amqp://fed:fedbus@rabbitmq-10000:5672
  site-9999: &site-9999
    <<: *routes
    BROKER_URL: amqp://fed:fedbus@rabbitmq-9999:5672
    ADMIN_URL: http://rabbitmq-9999:15672
  site-10000: &site-10000
    <<: *routes
    BROKER_URL: amqp://fed:fedbus@rabbitmq-10000:5672
    ADMIN_URL: http://rabbitmq-10000:15672

volumes:
  parties:
  relay:

services:
  # For a trial, one container makes everyone's keys. Between organisations, each makes its own.
  keys:
    <<: *party
    profiles: [rabbitmq, pulsar, replication, relay]
    environment: {KEYS: /keys, RELAY: /relay}
    volumes: ["parties:/keys", "relay:/relay"]
    command:
      - sh
      - -c
      - |
        set -e
        test -f "$$RELAY/relay.key" && exit
        fedbus init "$$KEYS" --parties guest:9999,host:10000,arbiter:10000 --relay relay:8443
        cp "$$KEYS/federation.yaml" "$$KEYS/relay.pem" "$$RELAY"
        mv "$$KEYS/relay.key" "$$RELAY"

  # One shared RabbitMQ.
  rabbitmq:
    <<: *rabbitmq
    profiles: [rabbitmq, test]
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
  guest-rabbitmq:
    <<: *on-rabbitmq
    environment: {<<: *rabbitmq-settings, ROLE: guest, ID: "9999"}
  host-rabbitmq:
    <<: *on-rabbitmq
    environment: {<<: *rabbitmq-settings, ROLE: host, ID: "10000"}
  arbiter-rabbitmq:
    <<: *on-rabbitmq
    environment: {<<: *rabbitmq-settings, ROLE: arbiter, ID: "10000"}

  # One shared Pulsar.
  pulsar:
    image: apachepulsar/pulsar:4.0.8
    profiles: [pulsar, test]
    # Advertising loopback makes a standalone keep each client on the address it came by, container or host.
    command: [bin/pulsar, standalone, --no-functions-worker, --no-stream-storage, --advertised-address, localhost]
    environment:
      PULSAR_MEM: -Xmx1g -XX:MaxDirectMemorySize=1g
    ports: ["127.0.0.1:6650:6650", "127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8080/admin/v2/namespaces/public/default"]
      interval: 5s
      timeout: 20s
      retries: 40
  guest-pulsar:
    <<: *on-pulsar
    environment: {<<: *pulsar-settings, ROLE: guest, ID: "9999"}
  host-pulsar:
    <<: *on-pulsar
    environment: {<<: *pulsar-settings, ROLE: host, ID: "10000"}
  arbiter-pulsar:
    <<: *on-pulsar
    environment: {<<: *pulsar-settings, ROLE: arbiter, ID: "10000"}

  # A RabbitMQ per party id, linked by shovels.
  rabbitmq-9999:
    <<: *rabbitmq
    profiles: [replication]
    ports: ["127.0.0.1:5673:5672", "127.0.0.1:15673:15672"]
  rabbitmq-10000:
    <<: *rabbitmq
    profiles: [replication]
    ports: ["127.0.0.1:5674:5672", "127.0.0.1:15674:15672"]
  guest-replication:
    <<: *replicated
    environment: {<<: *site-9999, ROLE: guest, ID: "9999"}
    depends_on:
      rabbitmq-9999: {condition: service_healthy}
      keys: {condition: service_completed_successfully}
  host-replication:
    <<: *replicated
    environment: {<<: *site-10000, ROLE: host, ID: "10000"}
    depends_on:
      rabbitmq-10000: {condition: service_healthy}
      keys: {condition: service_completed_successfully}
  arbiter-replication:
    <<: *replicated
    environment: {<<: *site-10000, ROLE: arbiter, ID: "10000"}
    depends_on:
      rabbitmq-10000: {condition: service_healthy}
      keys: {condition: service_completed_successfully}

  # A relay with the embedded bus behind it. Its volume holds its own key and messages, and no party's key.
  relay:
    <<: *party
    profiles: [relay]
    volumes: ["relay:/relay"]
    working_dir: /relay
    command: [fedbus, relay, federation.yaml, --listen, "0.0.0.0:8443"]
    environment: {no_proxy: relay}
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      test:  # The image has no curl.
        - CMD
        - python
        - -c
        - |
          import ssl, urllib.request
          urllib.request.urlopen("https://relay:8443/health", context=ssl.create_default_context(cafile="relay.pem"))
      interval: 5s
      timeout: 20s
      retries: 30
  guest-relay:
    <<: *on-relay
    environment: {<<: *relay-settings, ROLE: guest, ID: "9999"}
  host-relay:
    <<: *on-relay
    environment: {<<: *relay-settings, ROLE: host, ID: "10000"}
  arbiter-relay:
    <<: *on-relay
    environment: {<<: *relay-settings, ROLE: arbiter, ID: "10000"}

  # The integration tests that need no broker of their own.
  tests:
    build: {context: ., target: tests}
    profiles: [test]
    init: true
    command:
      - pytest
      - tests/transfer/test_exchange.py
      - tests/transfer/test_large_values.py
      - tests/cli/test_demo.py
      - -k
      - (rabbitmq or pulsar) and not replicated and not tls
    environment:
      FEDBUS_TEST_RABBITMQ_URL: amqp://fed:fedbus@rabbitmq:5672
      FEDBUS_TEST_PULSAR_URL: pulsar://pulsar:6650
      FEDBUS_TEST_PULSAR_ADMIN_URL: http://pulsar:8080
    depends_on:
      rabbitmq: {condition: service_healthy}
      pulsar: {condition: service_healthy}
