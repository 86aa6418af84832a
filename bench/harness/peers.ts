import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { networkInterfaces, tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import type { Work } from '../clients/work.ts';
import { bundle, expectLines } from './contenders.ts';
import type { Measured } from './measure.ts';
import { measureTree } from './process-tree.ts';
import { spawnSim } from './sim.ts';
import { PARAMETERS, SCHEMA, SYSTEM, writeRows } from './workload.ts';

export interface Peer {
  name: string;
  /** Its directory in bench/peers, and its name in `--peers`. */
  id: string;
  variant?: string;
}

const WARM_UP_SECONDS = 300;
const PEERS: Peer[] = [
  { name: 'LangGraph JS, bare undici', id: 'langgraph', variant: 'undici' },
  { name: 'LangGraph JS, openai SDK', id: 'langgraph', variant: 'pooled' },
  { name: 'Ray, bare aiohttp', id: 'ray', variant: 'aiohttp' },
  { name: 'Ray, openai SDK', id: 'ray', variant: 'sdk' },
  { name: 'Bespoke Curator', id: 'curator' },
  { name: 'NVIDIA DataDesigner', id: 'datadesigner' },
  { name: 'LOTUS', id: 'lotus' },
  { name: 'DocETL', id: 'docetl' },
];

/** Reads `--peers`: nothing, "all", or names with commas between them. */
export function choosePeers(flag: string): Peer[] {
  if (!flag) return [];
  const loopbackOnly = Object.values(networkInterfaces()).every((all) => all!.every(({ internal }) => internal));
  if (!loopbackOnly || !process.env.APWA_PEERS) {
    throw new Error('Peers try to reach other hosts, so they run only on loopback. Use `make bench`, on Linux.');
  }
  return PEERS.filter(({ id }) => flag === 'all' || flag.split(',').includes(id));
}

export const bundleLangGraph = (file: string, directory: string): Promise<string> =>
  bundle(`bench/peers/langgraph/${file}`, directory, join(process.env.APWA_PEERS!, 'langgraph/node_modules'));

/** Runs a peer's `script` on `work` in `home`, where it writes answers.jsonl. An empty `home` has no cache. */
export async function runPeerScript(
  id: string,
  script: string,
  work: object,
  home: string,
  capSeconds: number,
): Promise<Measured> {
  const path = join(home, 'work.json');
  await writeFile(path, JSON.stringify(work));
  const command =
    id === 'langgraph'
      ? [process.execPath, await bundleLangGraph(`${script}.mjs`, home)]
      : [join(process.env.APWA_PEERS!, id, 'bin/python'), resolve('bench/peers', id, `${script}.py`)];
  const env = { PATH: process.env.PATH, HOME: home, TMPDIR: home, PYTHONPATH: resolve('bench/peers') };
  return measureTree([...command, path], { cwd: home, env }, capSeconds);
}

/** Runs a peer with no cache. It must write `rows` answers, unless it meets the cap. */
export async function runPeer({ id, variant }: Peer, work: Work, rows: number, capSeconds: number): Promise<Measured> {
  // Directly under the temporary directory, because Ray's socket paths must be short.
  await using home = await mkdtempDisposable(join(tmpdir(), 'peer-'));
  const fullWork = { ...work, variant, system: SYSTEM, schema: SCHEMA, parameters: PARAMETERS };
  const measured = await runPeerScript(id, 'main', fullWork, home.path, capSeconds);
  if (!measured.stopped) await expectLines(join(home.path, 'answers.jsonl'), rows);
  return measured;
}

/** Runs each peer on one row, so that none is timed compiling bytecode or reading a cold disk. Returns those that work. */
export async function warmUp(peers: Peer[], input: string): Promise<Peer[]> {
  using sim = await spawnSim({});
  await writeRows(input, 1);
  const working = [];
  for (const peer of peers) {
    const run = runPeer(peer, { url: sim.url, concurrency: 1, input, levels: [] }, 1, WARM_UP_SECONDS);
    if (await run.catch((error) => reportFailure(peer.name, error))) working.push(peer);
  }
  return working;
}

/** Says why a peer gave no figure, and lets the others go on. */
export function reportFailure(name: string, error: unknown): undefined {
  console.error(`${name} did not run. ${(error as Error).message}`);
  process.exitCode = 1;
}
