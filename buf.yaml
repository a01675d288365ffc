version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENTS]
  # The services are Planner, Transfer and Verifier, as their commands and health checks name them.
  except: [SERVICE_SUFFIX]
  # TES fixes these enums' names, and protobuf's JSON must spell them as TES does.
  ignore_only:
    ENUM_VALUE_PREFIX: [protos/tesferry/v1/task.proto]
    ENUM_ZERO_VALUE_SUFFIX: [protos/tesferry/v1/task.proto]
breaking:
  use: [FILE]
