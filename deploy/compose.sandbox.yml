# docker compose -f docker-compose.yml -f deploy/compose.sandbox.yml up --build
#
# For the `code` judge. Docker's default profiles forbid the namespaces that bubblewrap makes.
services:
  inference:
    build:
      args:
        APT_PACKAGES: bubblewrap
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
