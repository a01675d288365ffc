# Every top-level key of Funnel's config, and every key of the sections that tesferry shares with it.
---
Compute: kubernetes
Database: postgres
EventWriters: [postgres, log]
Server: {HostName: tes.example.org, HTTPPort: "8000", BasicAuth: [{User: lab, Password: CANARY}]}
RPCClient:
  Timeout: {duration: 45s}
Scheduler: {ScheduleRate: 2s}
Node:
  Timeout: {disabled: true}
  Resources:
Logger: {level: debug}
Plugins: {Path: "", Params: {}}

Postgres: {Host: db.example.org, Password: CANARY}
BoltDB:
Badger:
DynamoDB: {}
Elastic: {Password: }
MongoDB: {Addrs: []}
Kafka: {Servers: [""]}
PubSub:
Datastore:

Slurm:
  Template: |
    #SBATCH -J {{.TaskId}}
HTCondor:
PBS:
GridEngine:
AWSBatch:
GCPBatch:

Worker:
  WorkDir: ./work
  ScratchPath: ""
  PollingRate: 3s
  LogUpdateRate: 0s
  LogTailSize: 4096
  LeaveWorkDir: false
  MaxParallelTransfers: 4
  DriverCommand: ""
  Container:
    PullCommand: pull --quiet {{.Image}}

Kubernetes:
  Executor: kubernetes
  Namespace: tes
  JobsNamespace: ""
  WorkerImage: ""
  ForbiddenPathPrefixes: []
  DisableReconciler: false
  DisableJobCleanup: false
  ReconcileRate: 20s
  Timeout: {duration: 90s}
  ServiceAccount: ""
  ServiceAccountTemplate: ""
  RoleTemplate: ""
  RoleBindingTemplate: ""
  WorkerTemplate: ""
  ExecutorTemplate: ""
  ConfigMapTemplate: ""
  PVTemplate: ""
  PVCTemplate: ""
  NodeSelector: {}
  Tolerations: []
  Resources:
    Limits: {Cpus: 4000m}
  Storage:
    WorkspaceVolume: work
    WorkerContainer: ""
    ExecutorContainer: ""
    volumes:
      - {name: work, persistentVolumeClaim: {claimName: work}}
      - {name: lab, persistentVolumeClaim: {claimName: lab}}
    volumeMounts:
      - {name: lab, mountPath: /mnt/lab}
    volumeClaimTemplates: []
    persistentVolumeTemplates: []

GenericS3:
  - {Disabled: true, Endpoint: "", Key: "", Secret: ""}
  - Endpoint: s3.example.org
    Bucket: lab
    Region: eu-north-1
    Key:
    Secret:
    KmsKeyID: ""
    AccountID: "000000000000"
    MountedRead: {Volume: lab, SubPath: "", Prefix: ""}
    MountedWrite: {Volume: lab, Prefix: "", Timeout: 2700s}
LocalStorage: {AllowedDirs: [./]}
AmazonS3: {Disabled: true}
GoogleStorage: {Disabled: true}
Swift: {Disabled: true}
HTTPStorage:
  Timeout: {duration: 20s}
FTPStorage: {Disabled: true}
