import { writeFile } from 'node:fs/promises';
import { uniform } from '../../hack/sim/random.ts';
import type { Group } from '../clients/work.ts';
import { buildModelManifest, buildTemplateManifest, createRowText, manifest } from './workload.ts';

const LEAVES = 2588;
const GROUPS = { section: 296, chapter: 71, volume: 6, book: 1 };
const COLUMNS = Object.keys(GROUPS);

/** Every prompt holds its node's name before any other node's. */
export const NODE_NAME = `(Ticket|${COLUMNS.join('|')}) \\d+`;

/** Runs of neighbours. Each group has a child, and exponential weights share out the rest. */
function createUnevenGroups(column: string, count: number, below: number): Group[] {
  let total = 0;
  const sums = Array.from({ length: count }, (_, at) => (total -= Math.log(uniform(column, at))));
  const ends = sums.map((sum, at) => at + 1 + Math.round((sum / total) * (below - count)));
  return ends.map((end, at) => {
    const start = ends[at - 1] ?? 0;
    return { name: `${column} ${at}`, children: Array.from({ length: end - start }, (_, child) => start + child) };
  });
}

export const leaves = Array.from({ length: LEAVES }, (_, at): Group => ({ name: `Ticket ${at}`, children: [] }));
export const levels = Object.entries(GROUPS).map(([column, count], depth, all) =>
  createUnevenGroups(column, count, all[depth - 1]?.[1] ?? LEAVES),
);

/** A row for each leaf, with the names of its groups. */
export async function writeLeaves(path: string): Promise<void> {
  const lines = leaves.map((_, leaf) => {
    let at = leaf;
    const groups = levels.map((level, depth) => {
      at = level.findIndex(({ children }) => children.includes(at));
      return [COLUMNS[depth], level[at]!.name];
    });
    return `${JSON.stringify({ text: createRowText(leaf), ...Object.fromEntries(groups) })}\n`;
  });
  await writeFile(path, lines.join(''));
}

export function buildTreeManifests(baseURL: string, concurrency: number): string {
  const steps = COLUMNS.map((column, depth) => ({
    name: `${column}s`,
    template: column,
    forEach: depth === 0 ? 'leaves' : `${COLUMNS[depth - 1]}s`,
    groupBy: COLUMNS.slice(depth),
  }));
  return [
    buildModelManifest(baseURL, concurrency),
    buildTemplateManifest('leaf', '{{ text }}'),
    ...COLUMNS.map((name) =>
      buildTemplateManifest(name, `{{ ${name} }}{% for row in rows %}\n{{ row.redacted }}{% endfor %}`),
    ),
    manifest('AgentJob', 'tree', {
      steps: [{ name: 'leaves', template: 'leaf', forEach: 'tickets' }, ...steps],
      outputs: [{ name: 'redacted', from: steps.at(-1)!.name, contract: { rows: 1 } }],
    }),
  ].join('');
}

/** Visits the tree from the bottom up, giving each node its children's values. Returns the values by level. */
export function foldTree(visit: (name: string, children: number[]) => number): number[][] {
  let below: number[] = [];
  return [leaves, ...levels].map(
    (level) =>
      (below = level.map(({ name, children }) =>
        visit(
          name,
          children.map((at) => below[at]!),
        ),
      )),
  );
}
