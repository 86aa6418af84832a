import { hash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, mkdtempDisposable, readFile, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { bundle } from '../harness/contenders.ts';
import { type Measured, measureNode } from '../harness/measure.ts';
import { reportFailure, runPeerScript } from '../harness/peers.ts';
import { spawnSim } from '../harness/sim.ts';
import { type Result, summarizeBill } from './result.ts';
import {
  buildEndpointOptions,
  computeAgreement,
  type InputTable,
  type OutputRow,
  readJsonLines,
  type Workload,
  writeInputTable,
} from './workload.ts';

const TIMEOUT_SECONDS = 1800;
const WARM_UP_ROWS = 2;
export const LOOP_NAME = 'openai SDK loop';

interface CostPeer {
  name: string;
  /** `loop`, or a directory in bench/peers. */
  id: string;
  rowsPerRequest?: number;
  isBatch?: boolean;
}

export const PACK_SIZES = [25, 100];
const PEERS: CostPeer[] = [
  { name: LOOP_NAME, id: 'loop' },
  { name: 'LOTUS', id: 'lotus' },
  { name: 'Curator, batch mode', id: 'curator', isBatch: true },
  ...PACK_SIZES.map((size) => ({ name: `DocETL, batch_prompt of ${size}`, id: 'docetl', rowsPerRequest: size })),
];

export interface PeerSettings {
  workload: Workload;
  table: InputTable;
  tokensPerMinute: number;
  /** The installed peers to run now. */
  peerIds: string[];
  /** Skips the peers that send one row per request. */
  isPackedOnly: boolean;
  resultsPath: string;
}

async function runLoop(work: object, home: string): Promise<Measured> {
  const workPath = join(home, 'work.json');
  await writeFile(workPath, JSON.stringify(work));
  return measureNode([await bundle('bench/cost/loop.ts', home), workPath, join(home, 'answers.jsonl')]);
}

/** An unbilled run on two rows comes first. It compiles the peer's bytecode and warms the provider's prompt cache. */
async function measurePeer(peer: CostPeer, { workload, table, tokensPerMinute }: PeerSettings): Promise<Result> {
  using sim = await spawnSim(buildEndpointOptions(workload, tokensPerMinute));
  // About 1.5 times the requests in flight that reach the limit. More would only add rejected requests.
  const concurrency = Math.ceil(tokensPerMinute / 300_000);
  async function runOnTable(input: InputTable): Promise<Measured & { agreement: number }> {
    await using home = await mkdtempDisposable(join(tmpdir(), 'peer-'));
    const { system, schema } = workload;
    const work = { url: sim.url, input: input.path, concurrency, system, schema, rowsPerRequest: peer.rowsPerRequest };
    const measured = await (peer.id === 'loop'
      ? runLoop(work, home.path)
      : runPeerScript(peer.id, 'cost', work, home.path, TIMEOUT_SECONDS));
    if (measured.stopped) throw new Error(`It timed out after ${TIMEOUT_SECONDS} s.`);
    const outputs = await readJsonLines<OutputRow>(join(home.path, 'answers.jsonl'));
    return { ...measured, agreement: computeAgreement(input, outputs) };
  }

  await runOnTable(await writeInputTable(workload, `${table.path}.warm-up`, WARM_UP_ROWS, false));
  const statsBefore = await sim.getStats();
  const { seconds, cpuSeconds, peakMiB, agreement } = await runOnTable(table);
  const bill = summarizeBill(await sim.getStats(), statsBefore);
  return { ...bill, agreement, seconds: peer.isBatch ? undefined : seconds, cpuSeconds, peakMiB };
}

/** Runs the peers in `peerIds`, and the loop if it has no saved result. Returns them with the saved results of the others. */
export async function getPeerResults(settings: PeerSettings): Promise<Record<string, Result>> {
  const { workload, tokensPerMinute, peerIds, isPackedOnly, resultsPath } = settings;
  const settingsHash = hash('sha1', JSON.stringify([workload, buildEndpointOptions(workload, tokensPerMinute)]));
  const saved: Record<string, Record<string, Result>> = existsSync(resultsPath)
    ? JSON.parse(await readFile(resultsPath, 'utf8'))
    : {};
  const results = (saved[settingsHash] ??= {});
  await mkdir(dirname(resultsPath), { recursive: true });
  const peers = PEERS.filter(({ rowsPerRequest }) => rowsPerRequest || !isPackedOnly);
  for (const peer of peers.filter(({ id, name }) => (id === 'loop' ? !results[name] : peerIds.includes(id)))) {
    const result = await measurePeer(peer, settings).catch((error) => reportFailure(peer.name, error));
    if (!result) continue;
    console.error(peer.name, JSON.stringify(result));
    results[peer.name] = result;
    await writeFile(resultsPath, JSON.stringify(saved, null, 2));
  }
  return Object.fromEntries(peers.filter(({ name }) => results[name]).map(({ name }) => [name, results[name]!]));
}
