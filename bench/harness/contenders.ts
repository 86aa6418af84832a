import { mkdtempDisposable, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { build } from 'esbuild';
import type { clients, Work } from '../clients/work.ts';
import { type Measured, measureNode } from './measure.ts';

/** Bundles a client as apwa is bundled, so that it starts as quickly. `modules` is a further node_modules. */
export async function bundle(entry: string, directory: string, modules?: string): Promise<string> {
  const outfile = join(directory, 'client.mjs');
  await build({
    entryPoints: [entry],
    outfile,
    bundle: true,
    format: 'esm',
    platform: 'node',
    nodePaths: modules ? [modules] : [],
    banner: { js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);" },
  });
  return outfile;
}

export async function expectLines(path: string, rows: number): Promise<void> {
  const written = (await readFile(path, 'utf8')).split('\n').length - 1;
  if (written !== rows) throw new Error(`${path} has ${written} of ${rows} rows.`);
}

/** The built `apwa run` on an empty store. The job reads "tickets" and must publish `rows` rows as "redacted". */
export async function runApwa(manifests: string, input: string, rows: number): Promise<Measured> {
  await using state = await mkdtempDisposable(`${input}-apwa-`);
  const job = join(state.path, 'job.yaml');
  await writeFile(job, manifests);
  const flags = ['-f', job, '--table', `tickets=${input}`, '--state', state.path, '--out', state.path];
  const measured = await measureNode(['dist/apwa.js', 'run', ...flags]);
  await expectLines(join(state.path, 'redacted.jsonl'), rows);
  return measured;
}

export async function runLoop(client: keyof typeof clients, work: Work): Promise<Measured> {
  await using directory = await mkdtempDisposable(`${work.input}-loop-`);
  const path = join(directory.path, 'work.json');
  await writeFile(path, JSON.stringify(work));
  return await measureNode([await bundle('bench/clients/loop.ts', directory.path), client, path]);
}
