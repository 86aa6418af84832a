// Joins Abt-Buy and de-duplicates Cora, with a judge endpoint that replays the true pairs. It reports counts, not times.
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { type Manifest, runManifests } from '../operator/index.ts';
import { readJsonLines } from './cost/workload.ts';
import { type Entity, type Pair, readEntities, readPairs, scorePairs } from './entities/data.ts';
import { startJudge } from './entities/judge.ts';
import { rounded, settings } from './harness/measure.ts';
import { choosePeers, reportFailure, runPeerScript } from './harness/peers.ts';

const PEER_TIMEOUT_SECONDS = 1800;
const PEER_CONCURRENCY = 8;
const CORA_COLUMNS = ['title', 'author'];

const flags = settings({ data: '', peers: '', topK: 5, rowsPerRequest: 20 });
if (!flags.data) {
  console.error(
    '--data must name a directory with abt.csv, buy.csv, abt-buy-matches.csv, cora.csv and cora-matches.csv. ' +
      'See docs/performance.md.',
  );
  process.exit(1);
}
const peerIds = choosePeers(flags.peers).map(({ id }) => id);
if (flags.peers && !peerIds.includes('lotus'))
  throw new Error('--peers must include lotus, the only peer with a join here.');

type OutputRow = Record<'id' | 'cluster' | 'left_id' | 'right_id', number>;

const createResource = (kind: string, name: string, spec: object): Manifest =>
  ({ apiVersion: API_VERSION, kind, metadata: { name }, spec }) as Manifest;

/** Runs `steps` with an empty cache, and returns the rows of the step named `result`. */
async function runSteps(
  tables: Record<string, Entity[]>,
  steps: object[],
  resources: Manifest[],
): Promise<OutputRow[]> {
  await using state = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
  const job = createResource('AgentJob', 'entities', { steps, outputs: [{ name: 'result', from: 'result' }] });
  const { succeeded, jobs, outputs } = await runManifests({
    stateDirectory: state.path,
    tables,
    resources: [...resources, job],
  });
  if (!succeeded) throw new Error(`The job failed: ${JSON.stringify(jobs.entities!.conditions)}`);
  return (await Array.fromAsync(outputs.result!)) as OutputRow[];
}

/** The Model and the template `judge`, which compares `columns`. */
function createJudgeResources(baseURL: string, noun: string, columns: string[]): Manifest[] {
  const formatCells = (side: string): string => columns.map((column) => `{{ ${side}_${column} }}`).join(' ');
  return [
    // SchemaOnly is apwa's default for OpenAI's host.
    createResource('Model', 'judge', { baseURL, model: 'judge', structuredOutput: 'SchemaOnly' }),
    createResource('SubtaskTemplate', 'judge', {
      model: 'judge',
      system: `Decide whether the two records are the same ${noun}.`,
      prompt: `L{{ left_id }}: ${formatCells('left')}\nR{{ right_id }}: ${formatCells('right')}`,
      output: { schema: { type: 'object', required: ['same'], properties: { same: { type: 'boolean' } } } },
    }),
  ];
}

const createJudgedSteps = (match: object, rowsPerRequest: number, resultName: string): object[] => [
  { name: 'candidates', match },
  { name: 'judged', template: 'judge', forEach: 'candidates', rowsPerRequest },
  { name: resultName, sql: 'SELECT left_id, right_id FROM judged WHERE same' },
];

const extractPairs = (rows: OutputRow[]): Pair[] => rows.map((row) => [row.left_id, row.right_id]);

/** Scores the pairs that `findPairs` returns. Requests and tokens are counted at the endpoint. */
async function measurePipeline(truePairs: Pair[], findPairs: (url: string) => Promise<Pair[]>): Promise<object> {
  const judge = await startJudge(truePairs);
  try {
    const scores = Object.entries(scorePairs(await findPairs(judge.url), truePairs));
    const { requests, promptTokens, completionTokens } = judge.stats();
    return {
      ...Object.fromEntries(scores.map(([name, score]) => [name, rounded(score, 3)])),
      requests,
      inputTokens: promptTokens,
      outputTokens: completionTokens,
    };
  } finally {
    await judge.close();
  }
}

async function runLotus(
  url: string,
  left: Entity[],
  right: Entity[],
  truePairs: Pair[],
  recall: number,
): Promise<Pair[]> {
  await using home = await mkdtempDisposable(join(tmpdir(), 'peer-'));
  const input = join(home.path, 'input.jsonl');
  const texts = [...left.map(({ id, name }) => `L${id}: ${name}`), ...right.map(({ id, name }) => `R${id}: ${name}`)];
  await writeFile(
    input,
    texts.map((text) => `${JSON.stringify({ text })}\n`),
  );
  const minTruePairCount = Math.round(recall * truePairs.length);
  const work = { url, input, concurrency: PEER_CONCURRENCY, schema: null, truePairs, minTruePairCount };
  const { stopped } = await runPeerScript('lotus', 'join', work, home.path, PEER_TIMEOUT_SECONDS);
  if (stopped) throw new Error(`It timed out after ${PEER_TIMEOUT_SECONDS} s.`);
  return readJsonLines<Pair>(join(home.path, 'answers.jsonl'));
}

async function measureAbtBuy(): Promise<void> {
  const abt = await readEntities(flags.data, 'abt.csv', ['name']);
  const buy = await readEntities(flags.data, 'buy.csv', ['name']);
  const truePairs = await readPairs(flags.data, 'abt-buy-matches.csv');
  const match = { left: 'abt', right: 'buy', columns: ['name'], topK: flags.topK };
  const candidates = extractPairs(await runSteps({ abt, buy }, [{ name: 'result', match }], []));
  const { recall } = scorePairs(candidates, truePairs);
  console.log(
    `\nAbt-Buy: ${abt.length} by ${buy.length} rows, ${truePairs.length} true pairs. With no Model, match has ` +
      `${candidates.length} candidates and recall ${rounded(recall, 3)} at topK ${flags.topK}.`,
  );

  const results: Record<string, object> = {};
  for (const rowsPerRequest of new Set([flags.rowsPerRequest, 1])) {
    results[`apwa, rowsPerRequest ${rowsPerRequest}`] = await measurePipeline(truePairs, async (url) => {
      const steps = createJudgedSteps(match, rowsPerRequest, 'result');
      return extractPairs(await runSteps({ abt, buy }, steps, createJudgeResources(url, 'product', ['name'])));
    });
  }
  if (peerIds.includes('lotus')) {
    const result = await measurePipeline(truePairs, (url) => runLotus(url, abt, buy, truePairs, recall)).catch(
      (error) => reportFailure('LOTUS', error),
    );
    if (result) results['LOTUS, tuned cascade'] = result;
  }
  console.table(results);
}

/** Every ordered pair of distinct rows in one cluster. */
function listClusterPairs(rows: OutputRow[]): Pair[] {
  return [...Map.groupBy(rows, ({ cluster }) => cluster).values()]
    .flatMap((members) => members.flatMap((left) => members.map((right): Pair => [left.id, right.id])))
    .filter(([leftId, rightId]) => leftId !== rightId);
}

async function measureCora(): Promise<void> {
  const papers = await readEntities(flags.data, 'cora.csv', CORA_COLUMNS);
  const unorderedPairs = await readPairs(flags.data, 'cora-matches.csv');
  // Both orders of each pair, which changes no score.
  const truePairs = [...unorderedPairs, ...unorderedPairs.map((pair) => pair.toReversed() as Pair)];
  const results: Record<string, object> = {};
  for (const columns of [['title'], CORA_COLUMNS]) {
    for (const topK of [5, 10]) {
      results[`${columns.join(' and ')}, topK ${topK}`] = await measurePipeline(truePairs, async (url) => {
        const steps = [
          ...createJudgedSteps({ left: 'papers', columns, topK }, flags.rowsPerRequest, 'duplicates'),
          { name: 'result', cluster: { from: 'papers', pairs: 'duplicates', key: 'id' } },
        ];
        return listClusterPairs(await runSteps({ papers }, steps, createJudgeResources(url, 'paper', columns)));
      });
    }
  }
  console.log(`\nCora: ${papers.length} rows, ${unorderedPairs.length} true pairs. Pairwise scores after cluster:`);
  console.table(results);
}

console.log('entities: the judge is a simulated endpoint that replays the true pairs, so it makes no errors.');
await measureAbtBuy();
await measureCora();
