import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError } from '../api/errors.ts';
import { type Heartbeat, MANAGER_PORT, type PodReport } from '../api/internal/protocol.ts';
import type { Controls, RunSpec } from '../api/internal/run.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { listCapabilities } from '../api/v1alpha1/template.ts';
import { log } from '../common/log.ts';
import { createRun } from '../create-run.ts';
import { SandboxPool } from '../engine/distributed/sandbox-pool.ts';
import { WorkerPool } from '../engine/distributed/worker-pool.ts';
import { FailureJournal } from '../engine/failure-journal.ts';
import type { Run } from '../engine/run.ts';
import { computeControlsHash } from '../engine/snapshot.ts';
import { HEARTBEAT_INTERVAL_MS } from '../limits/model-limiter.ts';
import { Tables } from '../tables/tables.ts';
import {
  buildErrorReport,
  createScratchDirectory,
  operatorClient,
  readAssignment,
  store,
  syncSandboxes,
} from './runtime.ts';
import { createManagerServer } from './tls.ts';

// Within a pod's grace period, after the run has stopped.
const FINAL_HEARTBEAT_TIMEOUT_MS = 5000;
const PROCESS_ID = randomUUID();

async function sendHeartbeat(run?: Run, quiescentControlsHash?: string): Promise<Controls> {
  const message: Heartbeat = {
    address: process.env.APWA_POD_IP!,
    process: PROCESS_ID,
    state: run?.getState(),
    quiescentControlsHash,
    ...run?.getTraffic(),
  };
  return (await operatorClient.requestJson<Controls>('POST', 'heartbeat', message))!;
}

/** Rejects if the operator is unreachable, which stops the manager so that it does not spend without current controls. */
async function runHeartbeatLoop(run: Run, pool: WorkerPool): Promise<never> {
  for (let controlsHash: string | undefined; ;) {
    await sleep(HEARTBEAT_INTERVAL_MS);
    const controls = await sendHeartbeat(
      run,
      run.isQuiescent() && !pool.hasUncommittedTurns() ? controlsHash : undefined,
    );
    run.setControls(controls);
    controlsHash = computeControlsHash(controls);
  }
}

export async function runManager(): Promise<void> {
  const spec = await readAssignment<RunSpec>();
  const admit = async (token: string): Promise<boolean> =>
    (await operatorClient.requestJson<boolean>('POST', 'admissions', { token })) === true;
  const expectedCapabilities = Object.values(spec.templates)
    .map(listCapabilities)
    .find((names) => names.length);
  const sandboxes = spec.capabilities && new SandboxPool(syncSandboxes, expectedCapabilities);
  const executor = new WorkerPool({ spec, server: await createManagerServer(), port: MANAGER_PORT, admit, sandboxes });
  const scratchDirectory = await createScratchDirectory();
  const journal = await FailureJournal.open(executor, store, spec);
  const run = await createRun({
    spec,
    controls: await sendHeartbeat(),
    store,
    tables: new Tables(store, scratchDirectory),
    scratchDirectory,
    executor: journal,
    batchGateway: executor,
  });
  process.once('SIGTERM', () => void journal.save().then(() => run.stop()));
  log.info({ job: spec.job, run: spec.id }, 'run started');

  const execution = run.execute().then(
    // The final heartbeat reports the last requests' latencies and returns the unused quota and budget grants.
    (): Promise<PodReport> => sendHeartbeat(run).then(() => ({})),
    async (error: unknown) => {
      // A superseded manager's heartbeat is rejected. Its unused budget grants then count as spent.
      await Promise.race([sendHeartbeat(run).catch(() => undefined), sleep(FINAL_HEARTBEAT_TIMEOUT_MS)]);
      // The pod restarts, and the run resumes from its committed state.
      if (!(error instanceof ApwaError) || getReasonTraits(error.reason).isTransient) throw error;
      return buildErrorReport(error);
    },
  );
  await operatorClient.requestJson(
    'POST',
    'report',
    await Promise.race([execution, runHeartbeatLoop(run, executor), ...(sandboxes ? [sandboxes.run()] : [])]),
  );
  log.info('run ended');
  await executor.close();
}
