import { readFile, statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { ValidationError } from '../api/errors.ts';
import { OPERATOR_SERVICE } from '../api/internal/protocol.ts';
import type { KubeClient } from '../kube/client.ts';
import { TenantRegistry } from '../state/tenants.ts';
import { FileSystemStore } from '../store/file-system.ts';
import type { Retention } from '../store/garbage-collector.ts';
import type { Backend } from '../store/store.ts';

/** The store's volume. With a bucket it holds only temporary files for uploads. */
const VOLUME_DIRECTORY = '/store';
const CREDENTIALS_DIRECTORY = '/var/run/apwa/store-keys';
export const SCRATCH_DIRECTORY = join(VOLUME_DIRECTORY, 'scratch');

/** The chart's `store` values. They are in the environment, so that `kubectl exec` has them too. */
export interface StoreSettings {
  maxUploadMiB: number;
  /** Absent after `helm upgrade --reuse-values` from a chart without it. */
  namespaceQuota?: string;
  retention: Retention;
  s3: { bucket: string; prefix: string; endpoint: string; region: string; secretName: string };
}

export function readStoreSettings(): StoreSettings {
  if (process.env.APWA_STORE) return JSON.parse(process.env.APWA_STORE) as StoreSettings;
  throw new ValidationError(
    'NotTheOperator',
    "Run this in the operator's pod: kubectl exec -n apwa-system deploy/apwa -- node dist/apwa.js store ...",
  );
}

export async function openBackend({ s3 }: StoreSettings): Promise<Backend> {
  if (!s3.bucket) return new FileSystemStore(VOLUME_DIRECTORY);
  const [{ BucketStore }, { createS3Client }] = await Promise.all([
    import('../store/bucket.ts'),
    import('../store/bucket.ts'),
  ]);
  const client = await createS3Client(
    { ...s3, endpoint: s3.endpoint || undefined, serviceAccountName: OPERATOR_SERVICE },
    (_secret, key) => readFile(join(CREDENTIALS_DIRECTORY, key), 'utf8').catch(() => undefined),
  );
  return new BucketStore(client, s3.bucket, s3.prefix.replace(/(?<=[^/])$/, '/'));
}

export async function openTenants(kube: KubeClient, settings: StoreSettings): Promise<TenantRegistry> {
  return new TenantRegistry(kube, await openBackend(settings), {
    defaultQuota: settings.namespaceQuota ?? 'Auto',
    isBucket: Boolean(settings.s3.bucket),
    getFreeBytes: () => statfs(VOLUME_DIRECTORY).then(({ bavail, bsize }) => bavail * bsize),
  });
}
