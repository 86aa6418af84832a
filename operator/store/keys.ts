// The layout of the store. Every key is built and parsed here. A key prefix ends in "/".

const INDEX_SUFFIX = '.index';

const toHex = (digest: string): string => digest.replace('sha256:', '');

/** The key prefixes that are listed to enumerate a store. `tenants` is at the root, and the others are in a tenant. */
export const keyPrefixes = {
  tenants: 'tenants/',
  tenant: (name: string): string => `tenants/${name}/`,
  tables: 'tables/',
  images: 'images/',
  cache: 'answers/',
  tasks: 'tasks/',
  jobs: 'jobs/',
  job: (job: string): string => `jobs/${job}/`,
  plans: (job: string): string => `jobs/${job}/plans/`,
  partitionMarkers: (job: string): string => `jobs/${job}/families/`,
  nameMarkers: 'names/',
  tableNameMarkers: (table: string): string => `names/${table}/`,
  pushMarkers: 'pushes/',
  createdMarkers: (keyPrefix: string): string => `${keyPrefix}made/`,
  localObjects: (kind: string): string => `objects/${kind}/`,
};

/** The keys of one tenant's data and records. */
export const keys = {
  table: (digest: string): string => `tables/${toHex(digest)}.parquet`,
  tableMeta: (digest: string): string => `tables/${toHex(digest)}.json`,
  /** The digests of the images that a table version's cells refer to. It is absent if they refer to none. */
  imageIndex: (digest: string): string => `tables/${toHex(digest)}.images`,
  image: (digest: string): string => `images/${toHex(digest)}`,
  /** The destination of a blob that failed verification. */
  quarantined: (key: string): string => key.replace(/\.\w+$/, '.damaged'),
  /** The key prefix of a cache partition. A job writes only below its own name, and reads the whole partition. */
  cachePartition: (partition: string, job?: string): string => `answers/${partition}/${job ? `${job}/` : ''}`,
  cacheSegment: (partition: string, job: string, segmentId: string): string =>
    `answers/${partition}/${job}/${segmentId}.log`,
  /** The index of a cache segment. It is beside the segment, so whatever erases or moves one covers both. */
  segmentIndex: (segmentKey: string): string => segmentKey + INDEX_SUFFIX,
  run: (
    job: string,
    run: string,
    file: 'spec' | 'ledger' | 'ledger-copy' | 'result' | 'failures' | 'failed-subtasks' | 'manager' | 'lab',
  ): string => `jobs/${job}/${run}/${file}.json`,
  /** The ids of the requests in one outstanding batch. */
  batchManifest: (job: string, run: string, token: string): string => `jobs/${job}/${run}/batches/${token}.json`,
  finishedSteps: (job: string): string => `jobs/${job}/steps.json`,
  /** A plan that succeeded, for later runs of the same task. */
  plan: (job: string, task: string): string => `${keyPrefixes.plans(job)}${task}.json`,
  /** The spend and the outstanding grants under a Model's budget. It outlives the Model. */
  modelLedger: (model: string): string => `budgets/${model}.json`,
  /** The time at which each key became eligible for garbage collection. */
  retention: 'retention.json',
  /** A resource of a local run, which has no API server to hold it. */
  localObject: (kind: string, name: string): string => `${keyPrefixes.localObjects(kind)}${name}.json`,
  /** The files that one `apwa run --out` command wrote. */
  outFileIndex: (commandHash: string): string => `out-files/${commandHash}.json`,
  /** The table versions of a state directory that were unreferenced at the previous prune. */
  pruneCandidates: 'prune.json',
};

/** Each pod is assigned one key prefix, which holds its input (`spec`) and its final report (`outcome`). */
export const assignmentKeys = {
  task: (id: string): string => `tasks/${id}/`,
  run: (job: string, run: string): string => `jobs/${job}/${run}/`,
  spec: (keyPrefix: string): string => `${keyPrefix}spec.json`,
  outcome: (keyPrefix: string): string => `${keyPrefix}outcome.json`,
};

/** The transcripts and artifacts of subtasks with tools, relative to their run's key prefix. */
export const subtaskKeys = {
  prefix: 'subtasks/',
  record: (id: string): string => `subtasks/${id}.json`,
  artifact: (id: string, index: number): string => `subtasks/${id}.${index}`,
  parseId: (key: string): string | undefined => /\/subtasks\/([0-9a-f]+)\.json$/.exec(key)?.[1],
};

/** Reference markers, which are the roots of garbage collection. */
export const markerKeys = {
  /** A current or earlier version of the DataTable named `table`. */
  tableName: (table: string, digest: string): string => keyPrefixes.tableNameMarkers(table) + toHex(digest),
  /** A version that the run or load at `keyPrefix` created, or found already stored. */
  createdVersion: (keyPrefix: string, digest: string): string => keyPrefixes.createdMarkers(keyPrefix) + toHex(digest),
  /** A version that a push has uploaded and that no DataTable references yet. */
  pushedVersion: (digest: string): string => keyPrefixes.pushMarkers + toHex(digest),
  /** A cache partition that `job` has read, whichever job wrote its entries. */
  partitionRead: (job: string, partition: string): string => keyPrefixes.partitionMarkers(job) + partition,
};

/** Whether `key` is a `keys.table`, a `keys.tableMeta` or a `keys.imageIndex`. */
export function isTableKey(key: string): boolean {
  return /^tables\/[0-9a-f]{64}\.(parquet|json|images)$/.test(key);
}

/** Whether `key` is a `keys.imageIndex`. */
export function isImageIndexKey(key: string): boolean {
  return key.endsWith('.images') && isTableKey(key);
}

/** Whether `key` is a `keys.image`. */
export function isImageKey(key: string): boolean {
  return /^images\/[0-9a-f]{64}$/.test(key);
}

/** Whether `key` is a copy of a run's ledger. */
export function isLedgerKey(key: string): boolean {
  return /^jobs\/[^/]+\/[^/]+\/ledger(-copy)?\.json$/.test(key);
}

/** Whether `key` is a `keys.segmentIndex`. */
export function isSegmentIndexKey(key: string): boolean {
  return key.startsWith(keyPrefixes.cache) && key.endsWith(`.log${INDEX_SUFFIX}`);
}

/** The segment of a `keys.segmentIndex`. */
export function parseSegmentKey(indexKey: string): string {
  return indexKey.slice(0, -INDEX_SUFFIX.length);
}

/** The digest in the key of a table file, a table record, an image or a reference marker. */
export function parseDigest(key: string): string {
  return `sha256:${/([0-9a-f]{64})(\.\w+)?$/.exec(key)?.[1]}`;
}

/** The job and the run of a key or key prefix below `assignmentKeys.run`. */
export function parseRunKey(key: string): { job: string; run: string } {
  const [, job = '', run = ''] = key.split('/');
  return { job, run };
}

/** The partition and the writing job, as far as `key` has them. Undefined if `key` is outside the response cache. */
export function parseCacheKey(key: string): { partition?: string; job?: string } | undefined {
  const [root, partition, job] = key.split('/');
  return `${root}/` === keyPrefixes.cache ? { partition, job } : undefined;
}

/** The DataTable's name in a `markerKeys.named`. */
export function parseTableName(key: string): string {
  return key.split('/')[1]!;
}
