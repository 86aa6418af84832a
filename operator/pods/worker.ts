import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError } from '../api/errors.ts';
import type { SecretKeyRef } from '../api/v1alpha1/fields.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import { runWorkerSession } from '../engine/distributed/worker-session.ts';
import { readImage } from '../store/images.ts';
import { operatorClient, readSecret, readToken, ROOT_CERTIFICATE, store } from './runtime.ts';

const readKey = ({ name, key }: SecretKeyRef): Promise<string | undefined> => readSecret(name, key);

const storeFile = (key: string, data: Uint8Array | string): Promise<void> =>
  store.put(process.env.APWA_FOLDER! + key, data);

export async function runWorker(): Promise<void> {
  const shutdownController = new AbortController();
  const { signal } = shutdownController;
  process.once('SIGTERM', () => shutdownController.abort());
  for (let pollCount = 0; !signal.aborted; pollCount++) {
    const manager = await operatorClient.requestJson<{ url: string; servername: string }>('GET', 'manager');
    if (manager) {
      const options = {
        ...manager,
        ca: ROOT_CERTIFICATE,
        token: await readToken(),
        readKey,
        readImage: (digest: string) => readImage(store, digest),
        storeFile,
        signal,
      };
      if ((await runWorkerSession(options)) === 'done') return;
      pollCount = 0;
    }
    await sleep(computeBackoffMs({ initialMs: 50, maxMs: 1000, multiplier: 1.05 }, pollCount));
  }
  // Exit with an error, because Kubernetes creates no more pods for a Job after one succeeds.
  throw new ApwaError('Stopped', 'The worker received SIGTERM.');
}
