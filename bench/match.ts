// The match step through `apwa run`, on generated names and vectors, at two sizes and against an exact search.
import { mkdtempDisposable, readFile, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { Random } from '../operator/common/random.ts';
import { normalizeVector, computeDot } from '../operator/common/vector.ts';
import { NgramVocabulary } from '../operator/engine/match/ngrams.ts';
import { Database } from '../operator/tables/database.ts';
import { measureNode, rounded, settings } from './harness/measure.ts';

const { rows, kinds } = settings({ rows: 100_000, kinds: 'text,vector' });
const TOP_K = 5;
const CHECKED_ROW_COUNT = 200;
const DIMENSION = 384;
// Sentence embeddings lie near a subspace of a few dozen dimensions, in clusters.
const LATENT_DIMENSION = 32;
const TOPIC_COUNT = 500;

interface Workload {
  sqlType: string;
  left: unknown[];
  right: unknown[];
  /** The scores of one left row against every right row. */
  computeScores(leftIndex: number): number[];
}

const createArray = <T>(length: number, create: () => T): T[] => Array.from({ length }, create);

/** Product names with Zipf-distributed words. A left row is a right row with a word dropped and a letter changed. */
function createTextWorkload(rowCount: number, random: Random): Workload {
  const syllables = createArray(
    300,
    () =>
      random.pick('bcdfghklmnprstvz'.split('')) + random.pick('aeiou'.split('')) + random.pick(['', '', 'n', 'r', 's']),
  );
  const words = createArray(20_000, () =>
    createArray(2 + random.nextInteger(2), () => random.pick(syllables)).join(''),
  );
  const drawWord = (): string => words[Math.floor(words.length ** random.next()) - 1]!;
  const right = createArray(rowCount, () =>
    [...createArray(4 + random.nextInteger(4), drawWord), random.nextInteger(36 ** 6).toString(36)].join(' '),
  );
  const left = createArray(rowCount, () => {
    const name = random.pick(right).split(' ').toSpliced(random.nextInteger(5), 1).join(' ');
    return name.split('').with(random.nextInteger(name.length), 'x').join('');
  });
  const vocabulary = new NgramVocabulary();
  for (const name of [...right, ...left]) vocabulary.addRow([name]);
  const rightVectors = right.map((name) => vocabulary.vectorizeRow([name]));
  function computeScores(leftIndex: number): number[] {
    const query = vocabulary.vectorizeRow([left[leftIndex]!]);
    const queryWeights = new Float32Array(vocabulary.size);
    query.ids.forEach((id, entry) => (queryWeights[id] = query.weights[entry]!));
    return rightVectors.map(({ ids, weights }) =>
      ids.reduce((sum, id, entry) => sum + queryWeights[id]! * weights[entry]!, 0),
    );
  }
  return { sqlType: 'VARCHAR', left, right, computeScores };
}

/** Both sides are drawn independently, so no row has a planted near-duplicate. */
function createVectorWorkload(rowCount: number, random: Random): Workload {
  const drawValue = (): number => random.next() - 0.5;
  const basis = createArray(DIMENSION, () => Float32Array.from(createArray(LATENT_DIMENSION, drawValue)));
  const topics = createArray(TOPIC_COUNT, () => Float32Array.from(createArray(LATENT_DIMENSION, drawValue)));
  function drawVector(): Float32Array {
    const latent = random.pick(topics).map((value) => value + drawValue());
    const vector = Float32Array.from(basis, (axis) => computeDot(axis, latent) + drawValue());
    normalizeVector(vector);
    return vector;
  }
  const [left, right] = [createArray(rowCount, drawVector), createArray(rowCount, drawVector)];
  const computeScores = (leftIndex: number): number[] => right.map((vector) => computeDot(left[leftIndex]!, vector));
  return { sqlType: 'FLOAT[]', left, right, computeScores };
}

async function writeParquet(path: string, cells: unknown[], sqlType: string): Promise<void> {
  await writeFile(
    `${path}.csv`,
    cells.values().map((cell, id) => `${id}|${typeof cell === 'string' ? cell : `[${String(cell)}]`}\n`),
  );
  const database = await Database.open({ memory_limit: '4GB' });
  const scan = `read_csv('${path}.csv', delim = '|', header = false, columns = {id: 'BIGINT', cell: '${sqlType}'})`;
  await database.queryRows(`COPY (FROM ${scan}) TO '${path}' (ROW_GROUP_SIZE 10000)`);
  database.close();
}

async function measureMatch(workload: Workload): Promise<Record<string, number>> {
  await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
  const getPath = (name: string): string => join(directory.path, name);
  await writeParquet(getPath('a.parquet'), workload.left, workload.sqlType);
  await writeParquet(getPath('b.parquet'), workload.right, workload.sqlType);
  const spec = {
    steps: [{ name: 'pairs', match: { left: 'a', right: 'b', columns: ['cell'], topK: TOP_K } }],
    outputs: [{ name: 'pairs', columns: ['left_id', 'right_id'] }],
  };
  await writeFile(
    getPath('job.yaml'),
    JSON.stringify({ apiVersion: API_VERSION, kind: 'AgentJob', metadata: { name: 'match' }, spec }),
  );
  const tableFlags = ['a', 'b'].map((name) => `--table=${name}=${getPath(`${name}.parquet`)}`);
  const { seconds, cpuSeconds, peakMiB } = await measureNode([
    'dist/apwa.js',
    'run',
    '-f',
    getPath('job.yaml'),
    ...tableFlags,
    `--state=${getPath('state')}`,
    `--out=${directory.path}`,
  ]);

  const lines = (await readFile(getPath('pairs.jsonl'), 'utf8')).trim().split('\n');
  const pairs = Map.groupBy(
    lines.map((line) => JSON.parse(line) as { left_id: number; right_id: number }),
    (pair) => pair.left_id,
  );
  let hitCount = 0;
  for (let leftIndex = 0; leftIndex < CHECKED_ROW_COUNT; leftIndex++) {
    const scores = workload.computeScores(leftIndex);
    const threshold = Float64Array.from(scores).sort().at(-TOP_K)!;
    hitCount += pairs.get(leftIndex)?.filter((pair) => scores[pair.right_id]! >= threshold).length ?? 0;
  }
  return {
    seconds: rounded(seconds),
    'CPU s': rounded(cpuSeconds),
    'peak MiB': Math.round(peakMiB),
    recall: hitCount / (CHECKED_ROW_COUNT * TOP_K),
  };
}

console.log(
  `match: the top ${TOP_K}, loading included. Recall is against an exact search for ${CHECKED_ROW_COUNT} rows.`,
);
const results: Record<string, Record<string, number>> = {};
for (const kind of kinds.split(',')) {
  const createWorkload = kind === 'text' ? createTextWorkload : createVectorWorkload;
  const small = await measureMatch(createWorkload(rows / 10, new Random(1)));
  const large = await measureMatch(createWorkload(rows, new Random(2)));
  results[`${kind}, ${rows / 10} rows`] = small;
  results[`${kind}, ${rows} rows`] = { ...large, 'time / small': rounded(large.seconds! / small.seconds!) };
}
console.table(results);
