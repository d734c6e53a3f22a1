# On the box with the model: docker compose up coordinator
# On each other box:         docker compose up worker
name: tandem

x-member: &member
  image: tandem
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  # mDNS and the links between workers need the box's own addresses.
  network_mode: host
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["cache:/cache"]

services:
  coordinator:
    <<: *member
    profiles: [coordinator]
    command: [serve, "${MODEL:-}", --host, 0.0.0.0, --cluster, "0.0.0.0:7070"]
    environment:
      TANDEM_TOKEN: ${TANDEM_TOKEN:?set it to the output of `tandem token`}
      TANDEM_API_KEY:
    volumes: ["cache:/cache", "${MODELS:-/srv/models}:/models:ro"]
    # Open answers get 25 s to end.
    stop_grace_period: 35s

  worker:
    <<: *member
    profiles: [worker]
    command: [worker]
    environment:
      TANDEM_TOKEN: ${TANDEM_TOKEN:?set it to the output of `tandem token`}

volumes:
  cache:
