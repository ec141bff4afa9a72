_base_: federation.yaml
broker:
  url: ${BROKER_URL}
  tls:
    ca: ${KEYS}/relay.pem
