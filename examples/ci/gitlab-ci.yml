# Add to .gitlab-ci.yml. Set the variable TORCHMEMLINT_REPOSITORY to the address of torchmemlint's repository.
torchmemlint:
  image: python:3.13
  script:
    - pip install "git+$TORCHMEMLINT_REPOSITORY"
    - torchmemlint check --output-format gitlab --output-file code-quality.json
  artifacts:
    when: always
    reports:
      codequality: code-quality.json
