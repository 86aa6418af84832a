import { mkdtemp } from 'node:fs/promises';
import { join } from 'node:path';
import { createRun } from '../../operator/create-run.ts';
import { buildControls } from '../../operator/engine/snapshot.ts';

export const ROWS = [
  { id: '007', text: 'Grüße, "quoted"\nand a second line', count: 1, share: 0.5, open: true, tags: ['a'] },
  { id: '008', text: 'row <8>', count: null, share: -1.25, open: false, tags: [] },
];

/** Readies a stored spec to run in this process. */
export async function createStoredRun(spec, { store, tables, scratch, executor }) {
  const controls = buildControls({ budget: spec.graph?.optimize.budget, suspend: false }, spec.models);
  return createRun({
    spec,
    controls,
    store,
    tables,
    executor,
    scratchDirectory: await mkdtemp(join(scratch, 'run-')),
  });
}
