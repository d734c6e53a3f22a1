# Gives a box's NVIDIA cards to its service: docker compose -f compose.yaml -f compose.gpu.yaml up worker
x-cards: &cards
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  coordinator: *cards
  worker: *cards
