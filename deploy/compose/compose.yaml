# Three nodes on one machine, with TLS and passwords. See docs/deployment.md.
#
#   export ASOF_ADMIN_PASSWORD=$(openssl rand -hex 16)
#   docker compose up -d --wait
#   docker compose exec asof-1 asof status
name: asof

x-container: &container
  image: ${ASOF_IMAGE:-localhost/asof:0.1.0}
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-node: &node
  <<: *container
  command: [serve]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    certificates: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, asof, status, --wait, --timeout=4s]
    interval: 5s
    start_period: 1m

x-settings: &settings
  ASOF_DATA: /var/lib/asof/data
  ASOF_PEERS: 1=asof-1:7500,2=asof-2:7500,3=asof-3:7500
  ASOF_PEER_LISTEN: 0.0.0.0:7500
  ASOF_HTTP_LISTEN: 0.0.0.0:8081
  ASOF_ADVERTISE_HOST: ${ASOF_HOST:-localhost}
  ASOF_AUTH: "true"
  ASOF_ADMIN_PASSWORD: ${ASOF_ADMIN_PASSWORD:?choose a password for the user admin}
  ASOF_TLS_CERT: /etc/asof/tls/tls.crt
  ASOF_TLS_KEY: /etc/asof/tls/tls.key
  ASOF_PEER_TLS_CA: /etc/asof/tls/ca.crt
  # For the health check and `docker compose exec`.
  ASOF_USER: admin
  ASOF_PASSWORD: ${ASOF_ADMIN_PASSWORD}
  ASOF_TLS_CA: /etc/asof/tls/ca.crt
  ASOF_TLS_NAME: asof-peer

services:
  # Makes the certificates, and renews them at every `up`.
  certificates:
    <<: *container
    command: [certs, /etc/asof/tls, --host, "${ASOF_HOST:-localhost}", --host, 127.0.0.1]
    network_mode: none
    volumes: [tls:/etc/asof/tls]

  asof-1:
    <<: *node
    environment:
      <<: *settings
      ASOF_ID: 1
      ASOF_LISTEN: 0.0.0.0:7400
      ASOF_KAFKA_LISTEN: 0.0.0.0:9092
      ASOF_SERVERS: 127.0.0.1:7400
    ports:
      - ${ASOF_BIND:-127.0.0.1}:7400:7400
      - ${ASOF_BIND:-127.0.0.1}:9092:9092
      - ${ASOF_BIND:-127.0.0.1}:8081:8081
    volumes: [data-1:/var/lib/asof, tls:/etc/asof/tls:ro]

  asof-2:
    <<: *node
    environment:
      <<: *settings
      ASOF_ID: 2
      ASOF_LISTEN: 0.0.0.0:7401
      ASOF_KAFKA_LISTEN: 0.0.0.0:9093
      ASOF_SERVERS: 127.0.0.1:7401
    ports:
      - ${ASOF_BIND:-127.0.0.1}:7401:7401
      - ${ASOF_BIND:-127.0.0.1}:9093:9093
      - ${ASOF_BIND:-127.0.0.1}:8082:8081
    volumes: [data-2:/var/lib/asof, tls:/etc/asof/tls:ro]

  asof-3:
    <<: *node
    environment:
      <<: *settings
      ASOF_ID: 3
      ASOF_LISTEN: 0.0.0.0:7402
      ASOF_KAFKA_LISTEN: 0.0.0.0:9094
      ASOF_SERVERS: 127.0.0.1:7402
    ports:
      - ${ASOF_BIND:-127.0.0.1}:7402:7402
      - ${ASOF_BIND:-127.0.0.1}:9094:9094
      - ${ASOF_BIND:-127.0.0.1}:8083:8081
    volumes: [data-3:/var/lib/asof, tls:/etc/asof/tls:ro]

volumes:
  tls:
  data-1:
  data-2:
  data-3:
