import { setImmediate } from 'node:timers/promises';
import { exactSearch, MetricKind } from 'usearch';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { Random } from '../../common/random.ts';
import { normalizeVector, computeDot } from '../../common/vector.ts';
import type { Tables } from '../../tables/tables.ts';
import { findDimensions, readEmbeddings } from '../match/embeddings.ts';

// The centroids are fitted to a sample, so that the time is linear in the rows and the memory is bounded.
const SAMPLE_ROWS_PER_CLUSTER = 256;
const MAX_SAMPLE_ROWS = 20_000;
const MAX_ITERATIONS = 20;
const ROWS_PER_YIELD = 512;
// Below this cosine distance, two vectors differ only by rounding.
const MIN_DISTANCE = 1e-5;

function findNearestCentroid(centroids: Float32Array, vector: Float32Array): number {
  return Number(exactSearch(centroids, vector, vector.length, 1, MetricKind.IP, 1).keys[0]);
}

/** Greedy k-means++: of a few points drawn in proportion to their distance, the one that helps the most is added. */
async function selectInitialCentroids(sample: Float32Array[], count: number, random: Random): Promise<Float32Array[]> {
  const centroids: Float32Array[] = [];
  let distances = sample.map(() => 2);
  const sumDistances = (values: number[]): number => values.reduce((sum, value) => sum + value, 0);
  // A poor initial centroid matters less when there are many.
  const trialCount = count > 100 ? 1 : 4;
  while (centroids.length < count && sumDistances(distances) > 0) {
    const trials = Array.from({ length: trialCount }, () => {
      let remainder = random.next() * sumDistances(distances);
      const point = sample.find((_, index) => (remainder -= distances[index]!) < 0) ?? sample.at(-1)!;
      const newDistances = sample.map((other, index) => {
        const distance = 1 - computeDot(point, other);
        return distance < MIN_DISTANCE ? 0 : Math.min(distance, distances[index]!);
      });
      return { point, newDistances, total: sumDistances(newDistances) };
    });
    const best = trials.reduce((a, b) => (b.total < a.total ? b : a));
    centroids.push(best.point);
    distances = best.newDistances;
    await setImmediate();
  }
  return centroids;
}

/** Spherical k-means. Returns the centroids, concatenated. */
async function fitCentroids(sample: Float32Array[], count: number, random: Random): Promise<Float32Array> {
  const initialCentroids = await selectInitialCentroids(sample, count, random);
  const dimension = sample[0]?.length ?? 0;
  const centroids = new Float32Array(initialCentroids.length * dimension);
  initialCentroids.forEach((centroid, index) => centroids.set(centroid, index * dimension));
  const assignments = new Int32Array(sample.length).fill(-1);
  for (let iteration = 0, hasChanged = true; hasChanged && iteration < MAX_ITERATIONS; iteration++) {
    const sums = initialCentroids.map(() => new Float32Array(dimension));
    hasChanged = false;
    for (const [index, vector] of sample.entries()) {
      const nearest = findNearestCentroid(centroids, vector);
      hasChanged ||= nearest !== assignments[index];
      assignments[index] = nearest;
      const sum = sums[nearest]!;
      for (let axis = 0; axis < dimension; axis++) sum[axis]! += vector[axis]!;
      if (index % ROWS_PER_YIELD === 0) await setImmediate();
    }
    for (const [index, sum] of sums.entries()) if (normalizeVector(sum)) centroids.set(sum, index * dimension);
  }
  return centroids;
}

/** Returns each row's cluster, numbered in the order of the clusters' first rows. A row with no vector has none. */
export async function assignClusters(
  tables: Tables,
  table: TableVersion,
  columns: string[],
  count: number,
): Promise<(number | null)[]> {
  const dimensions = await findDimensions(tables, table, columns);
  const random = new Random(0);
  const sampleSize = Math.min(count * SAMPLE_ROWS_PER_CLUSTER, MAX_SAMPLE_ROWS);
  const sample: Float32Array[] = [];
  let seenCount = 0;
  for await (const { values } of readEmbeddings(tables, table, columns, dimensions)) {
    if (!normalizeVector(values)) continue;
    // Reservoir sampling.
    const slot = ++seenCount <= sampleSize ? sample.length : random.nextInteger(seenCount);
    if (slot < sampleSize) sample[slot] = values;
  }
  const centroids = await fitCentroids(sample, count, random);
  const ids = new Map<number, number>();
  return Array.fromAsync(readEmbeddings(tables, table, columns, dimensions), ({ values, nonNullCount }) =>
    nonNullCount ? ids.getOrInsert(findNearestCentroid(centroids, values), ids.size) : null,
  );
}
