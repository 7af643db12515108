# For .gitlab-ci.yml in a repository that has a farm.toml and its farm.lock. It takes these CI/CD variables:
#   FARM_SERVER, and FARM_IMAGE: the server's own image, built from infra/Dockerfile, plus any framework that the sources need
#   FARM_READ_TOKEN (scope read), masked
#   FARM_SUBMIT_TOKEN (scope submit), masked and protected, so that no merge request can reach it
.kernels:
  image: $FARM_IMAGE
  # The runner's cache spares downloads, and stands in for the server when that is down.
  # Each branch fills its own, since GitLab hides a protected branch's cache from the others.
  cache:
    key: kernel-farm-$CI_COMMIT_REF_SLUG
    paths: [farm-cache.zip]
  before_script:
    - if [ -f farm-cache.zip ]; then farm cache import farm-cache.zip || true; fi
  artifacts:
    when: always
    paths: [out]
    reports:
      junit: kernels.xml

merge-request:
  extends: .kernels
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    FARM_TOKEN: $FARM_READ_TOKEN
  script:
    - farm explain || true
    - farm build --read-only --fallback local --locked -o out --junit kernels.xml
    - FARM_SERVER='' farm cache export farm-cache.zip --manifest farm.toml

main:
  extends: .kernels
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    FARM_TOKEN: $FARM_SUBMIT_TOKEN
  script:
    - farm build --fallback local --locked -o out --junit kernels.xml
    - FARM_SERVER='' farm cache export farm-cache.zip --manifest farm.toml
