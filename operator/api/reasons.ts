/** What a reason means for control flow. Code branches on these traits or on a `Reason`, never on a message's text. */
export interface ReasonTraits {
  /** A manager pod restarts and the run continues, instead of ending with this reason. */
  isTransient?: true;
  /** Only a user's action ends the stall, so the run needs no share of a Model's limits and releases its pods at once. */
  needsUser?: true;
  /** The Model's settings may be the cause, so editing them restarts a stalled run. */
  concernsModel?: true;
  /** The template may be the cause, so editing any input restarts a stalled run. */
  concernsTemplate?: true;
  /** A NetworkPolicy may be the cause, so the message gets the egress hint. */
  concernsEgress?: true;
  /** The endpoint failed regardless of the row, which the Model's circuit breaker handles. */
  isOutage?: true;
  /** The status with which the operator's API or a served graph responds. */
  httpStatus?: number;
}

const TRAITS = {
  AwaitingApproval: { needsUser: true },
  BadRequest: { httpStatus: 400 },
  BadResponse: { isOutage: true },
  BatchMismatch: { needsUser: true },
  BatchRejected: { concernsModel: true, concernsTemplate: true },
  BatchUnsupported: { concernsModel: true },
  BudgetExhausted: { needsUser: true },
  ConnectionLost: { isOutage: true },
  DiskFull: { isTransient: true },
  EndpointFailing: { concernsModel: true },
  EndpointUnreachable: { concernsModel: true, concernsEgress: true },
  Forbidden: { httpStatus: 403 },
  InternalError: { isTransient: true, httpStatus: 500 },
  KeyMissing: { concernsModel: true },
  KubernetesRefused: { httpStatus: 503 },
  KubernetesUnreachable: { httpStatus: 503 },
  ModelNotFound: { concernsModel: true },
  ModelUnavailable: { isOutage: true },
  ModelBudgetExhausted: { needsUser: true, httpStatus: 429 },
  NoLeader: { httpStatus: 503 },
  OperatorUnreachable: { httpStatus: 503 },
  PromptTooLong: { httpStatus: 400 },
  QuotaExhausted: { concernsModel: true },
  RateLimited: { concernsModel: true },
  Refused: { httpStatus: 400 },
  RequestRejected: { concernsModel: true, concernsTemplate: true },
  ServerError: { isOutage: true },
  StillPresent: { httpStatus: 409 },
  Stopped: { isTransient: true },
  StoreFull: { isTransient: true },
  StoreQuotaExceeded: { isTransient: true, httpStatus: 507 },
  StoreUnavailable: { isTransient: true, httpStatus: 503 },
  SubtasksFailing: { needsUser: true, concernsTemplate: true },
  Superseded: { isTransient: true, httpStatus: 409 },
  Suspended: { needsUser: true },
  Timeout: { isOutage: true, httpStatus: 504 },
  Unauthenticated: { isTransient: true, httpStatus: 401 },
  Unauthorized: { concernsModel: true },
  Unreachable: { concernsEgress: true },
  UploadTooLarge: { httpStatus: 413 },
  invalid_api_key: { httpStatus: 401 },
  not_found: { httpStatus: 404 },
  overloaded: { httpStatus: 429 },
} as const satisfies Record<string, ReasonTraits>;

/** Every reason that apwa reports in a condition, an error row or an error. Users match on them, so none is ever renamed. */
// prettier-ignore
export type Reason =
  | keyof typeof TRAITS
  | `${'AgentJob' | 'Capability' | 'DataTable' | 'Model' | 'SubtaskTemplate' | 'WorkflowGraph'}Missing`
  | 'AlreadyRunning' | 'AmbiguousHeader' | 'AmbiguousPartition' | 'AmbiguousQuote' | 'AmbiguousRow' | 'AnonymousServingNotAllowed'
  | 'AnswerTooLarge' | 'ArtifactMissing' | 'ArtifactTooLarge' | 'AssertionFailed' | 'AssignmentLost' | 'BatchPending' | 'BinaryFile'
  | 'BudgetTooSmall' | 'CalibrationFailed' | 'Cancelled' | 'ConfigMapMissing' | 'ConfigMapNotAllowed'
  | 'ContractViolated' | 'CrashLoop' | 'Cycle' | 'Deleted' | 'DerivationCycle' | 'DigestMismatch' | 'DownloadFailed'
  | 'DryRun' | 'EgressNotAllowed' | 'EmbeddingModelMissing' | 'EmptyAnswer' | 'EmptyFile' | 'ExportFailed'
  | 'Exporting' | 'GenerationFailed' | 'ImageNotAllowed' | 'ImageUnavailable' | 'InUse' | 'Inconclusive'
  | 'InputFailed' | 'InputsChanged' | 'InputsTooLarge' | 'Inspected' | 'Inspecting' | 'Interrupted' | 'InvalidBytes'
  | 'InvalidCSV' | 'InvalidCell' | 'InvalidCertificate' | 'InvalidContract' | 'InvalidExport' | 'InvalidFlag'
  | 'InvalidFlags' | 'InvalidGraph' | 'InvalidJSON' | 'InvalidKey' | 'InvalidManifest' | 'InvalidModel'
  | 'InvalidName' | 'InvalidNetwork' | 'InvalidOutput' | 'InvalidPlan' | 'InvalidQuestion' | 'InvalidSQL'
  | 'InvalidSchedule' | 'InvalidSchema' | 'InvalidSpec' | 'InvalidSteps' | 'InvalidTemplate' | 'InvalidURL'
  | 'IsolationUnproven' | 'LinkLocalAddress' | 'Loaded' | 'Loading' | 'LoopbackURL' | 'ManagerBlocked'
  | 'ManagerCallFailed' | 'ManagerStuck' | 'NameTaken' | 'NamespaceGone' | 'NeedsCluster' | 'NestedTooDeep'
  | 'NetworkPolicyNotEnforced' | 'NoCluster' | 'NoFiles' | 'NoGain' | 'NoProgress' | 'NoResult' | 'NoTools'
  | 'NotEnded' | 'NotFound' | 'NotInstalled' | 'NotIsolated' | 'NotOptimized' | 'NotPlanned' | 'NotReady'
  | 'NotTheOperator' | 'NothingToRun' | 'NumberTooLarge' | 'Optimized' | 'Optimizing' | 'OutOfMemory'
  | 'OutputConflict' | 'OutputTaken' | 'OutsideVolume' | 'Passed' | 'PersistentVolumeClaimNotAllowed' | 'Pinned'
  | 'PlanDrifted' | 'PodNotStarting' | 'PodsRefused' | 'PricesMissing' | 'Publishing' | 'QueryFailed' | 'QueryTimeout' | 'Queued'
  | 'RaggedRow' | 'RecordDamaged' | 'Reloading' | 'RollingOut' | 'RoundsExhausted' | 'RowTooLarge' | 'RunLost'
  | 'Running' | 'S3Refused' | 'Sampled' | 'SandboxExited' | 'SandboxLost' | 'SandboxMisconfigured'
  | 'SandboxOutOfDisk' | 'SandboxOutOfMemory' | 'SchemaViolation' | 'SecretNotAllowed' | 'ServerFailed'
  | 'ServerNotAnswering' | 'ServiceAccountNotAllowed' | 'ServiceNotAllowed' | 'ServiceNotFound' | 'ServiceTaken'
  | 'Serving' | 'Starting' | 'SubtasksFailed' | 'Succeeded' | 'TableDamaged' | 'TableLost' | 'TemplateFailed'
  | 'TooFewQuestions' | 'TooManyColumns' | 'TooManyTools' | 'TooManyTurns' | 'ToolFailed' | 'ToolNotFound'
  | 'ToolTimeout' | 'Truncated' | 'UnexpectedJSON' | 'Unfinished' | 'UnknownColumn' | 'UnknownEncoding'
  | 'UnknownFormat' | 'UnreadableFile' | 'Unschedulable' | 'UnsupportedDecimal' | 'Valid' | 'VersionNotStored'
  | 'VolumeMissing' | 'VolumeNotWritable' | 'WaitingForInputs' | 'WaitingForQuota' | 'WorkerLost' | 'invalid_body'
  | 'AmbiguousSheet' | 'ArchiveTooLarge' | 'DatabaseRejected' | 'FormulaNotCalculated' | 'InvalidArchive'
  | 'InvalidConnectionString' | 'InvalidWorkbook' | 'UnknownSheet' | 'WorkbookTooLarge'
  | 'DocumentTimeout' | 'DocumentTooLarge' | 'EncryptedFile' | 'ImageLost' | 'NoTextLayer'
  | 'BatchesAbandoned' | 'CancelingBatches' | 'WaitingForBatches'
  | 'unsupported_parameter';

/** `reason` may come from a stored status or another version's pod, so an unknown one has no traits. */
export function getReasonTraits(reason: string | undefined): ReasonTraits {
  return (TRAITS as Record<string, ReasonTraits>)[reason ?? ''] ?? {};
}
