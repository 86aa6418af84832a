import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import type { Progress } from '../operator/api/v1alpha1/status.ts';
import { type Manifest, runManifests } from '../operator/index.ts';

function createManifest(kind: string, name: string, spec: object): Manifest {
  return { apiVersion: API_VERSION, kind, metadata: { name }, spec } as Manifest;
}

/** Runs one step over `rowCount` short rows, on the Model "first", and returns its final progress. */
export async function runLabelJob(
  rowCount: number,
  models: Record<string, object>,
  template: object,
): Promise<Progress> {
  const stateDirectory = await mkdtemp(join(tmpdir(), 'apwa-bench-'));
  try {
    const { succeeded, jobs } = await runManifests({
      stateDirectory,
      tables: { rows: Array.from({ length: rowCount }, (_, id) => ({ text: `Ticket ${id} is open.` })) },
      resources: [
        ...Object.entries(models).map(([name, spec]) => createManifest('Model', name, { model: 'sim', ...spec })),
        createManifest('SubtaskTemplate', 'label', { model: 'first', prompt: '{{ text }}', ...template }),
        createManifest('AgentJob', 'label', { steps: [{ name: 'label', template: 'label', forEach: 'rows' }] }),
      ],
    });
    if (!succeeded) throw new Error(jobs.label!.conditions![0]!.message);
    return jobs.label!.progress!;
  } finally {
    await rm(stateDirectory, { recursive: true });
  }
}
