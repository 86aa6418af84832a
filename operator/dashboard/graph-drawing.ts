import dagre from '@dagrejs/dagre';
import { type GraphNode, type ScheduledInterval, simulateSchedule, sortTopologically } from '../agents/workflow/dag.ts';
import { computeGraphHash } from '../agents/workflow/workflow.ts';
import type { Dag } from '../api/v1alpha1/graph.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import { type Content, type Html, markup } from './components.ts';

const BOX = { width: 132, height: 44 };
const COLORS = { text: '#1f2933', line: '#9aa5b1', box: '#f0f4f8', highlight: '#c2410c', highlightFill: '#ffedd5' };

export interface Box {
  title: string;
  subtitle: string;
  isHighlighted?: boolean;
  /** Incoming edges. `from` is the index of the source box. */
  after: { from: number; isHighlighted?: boolean }[];
}

interface Drawing {
  body: Html;
  width: number;
  height: number;
}

function truncateLabel(name: string): string {
  return name.length > 18 ? `${name.slice(0, 17)}…` : name;
}

function renderLabel(x: number, y: number, text: string, { anchor = 'middle', size = 13, weight = 400 } = {}): Html {
  return markup`<text x="${x}" y="${y}" fill="${COLORS.text}" text-anchor="${anchor}" font-size="${size}" font-weight="${weight}">${text}</text>`;
}

function renderRectangle(
  x: number,
  y: number,
  width: number,
  height: number,
  isHighlighted: boolean | undefined,
): Html {
  return markup`<rect x="${x}" y="${y}" width="${width}" height="${height}" rx="4" fill="${isHighlighted ? COLORS.highlightFill : COLORS.box}" stroke="${isHighlighted ? COLORS.highlight : COLORS.line}"/>`;
}

export function drawDag(boxes: Box[]): Drawing {
  const graph = new dagre.graphlib.Graph()
    .setGraph({ rankdir: 'LR', nodesep: 14, ranksep: 36, marginy: 16 })
    .setDefaultEdgeLabel(() => ({}));
  boxes.forEach(({ after }, i) => {
    graph.setNode(`${i}`, { ...BOX });
    for (const { from } of after) graph.setEdge(`${from}`, `${i}`);
  });
  dagre.layout(graph);
  const parts = boxes.map(({ title, subtitle, isHighlighted, after }, i): Content => {
    const { x, y } = graph.node(`${i}`) as { x: number; y: number };
    const edges = after.map((edge) => {
      const { points } = graph.edge(`${edge.from}`, `${i}`) as { points: { x: number; y: number }[] };
      const path = points.map((point) => `${point.x},${point.y}`).join(' ');
      return markup`<polyline points="${path}" fill="none" stroke="${edge.isHighlighted ? COLORS.highlight : COLORS.line}" stroke-width="${edge.isHighlighted ? 2 : 1}" marker-end="url(#arrow)"/>`;
    });
    const box = renderRectangle(x - BOX.width / 2, y - BOX.height / 2, BOX.width, BOX.height, isHighlighted);
    return [
      edges,
      box,
      renderLabel(x, y - 3, truncateLabel(title), { weight: 600 }),
      renderLabel(x, y + 13, truncateLabel(subtitle), { size: 11 }),
    ];
  });
  const { width, height } = graph.graph() as { width: number; height: number };
  return { body: markup`${parts}`, width, height };
}

export function renderSvgDocument({ body, width, height }: Drawing): Html {
  const [totalWidth, totalHeight] = [width + 24, height + 24];
  const arrow = markup`<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L8 4L0 8z" fill="${COLORS.text}"/></marker>`;
  return markup`<svg xmlns="http://www.w3.org/2000/svg" width="${totalWidth}" height="${totalHeight}" viewBox="0 0 ${totalWidth} ${totalHeight}" font-family="system-ui, sans-serif"><defs>${arrow}</defs><rect width="100%" height="100%" fill="#fff"/><g transform="translate(12 12)">${body}</g></svg>`;
}

const CHART = { left: 130, width: 620, row: 22 };

export interface Panel {
  title: string;
  nodes: GraphNode[];
  intervals: ScheduledInterval[];
  /** The indexes of the nodes on the critical path. */
  criticalPath: Set<number>;
  hasLatencies: boolean;
}

function formatDuration(ms: number, hasLatencies: boolean): string {
  if (!hasLatencies) return `${ms} ${ms === 1 ? 'call' : 'calls'} deep`;
  return ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`;
}

/** The graph as written, or the original and the candidate of its optimization. */
export function buildPanels({ spec, status }: Resource<'WorkflowGraph'>): Panel[] {
  const optimization = status?.run?.startsWith(computeGraphHash(spec)) ? status.optimization : undefined;
  const buildPanel = (name: string, dag: Dag): Panel => {
    const nodes = sortTopologically(dag, spec.agents);
    const intervals = simulateSchedule(nodes, optimization?.latenciesMs ?? {}, spec.executors);
    const criticalPath = new Set<number>();
    // Walk back through the dependency that delayed each node: an input, or else a free executor.
    for (let index: number | undefined = nodes.length - 1; index !== undefined;) {
      const startMs: number = intervals[index]!.startMs;
      criticalPath.add(index);
      index = [...nodes[index]!.after, ...nodes.keys()].find(
        (i) => !criticalPath.has(i) && intervals[i]!.endMs === startMs,
      );
    }
    const hasLatencies = Boolean(optimization);
    return {
      title: `${name}, ${formatDuration(intervals.at(-1)!.endMs, hasLatencies)}${hasLatencies ? ' at P95' : ''}`,
      nodes,
      intervals,
      criticalPath,
      hasLatencies,
    };
  };
  if (!optimization?.candidate)
    return [buildPanel(optimization ? 'Original' : 'As written', optimization?.original ?? spec)];
  return [
    buildPanel('Before', optimization.original),
    buildPanel(optimization.outcome === 'Passed' ? 'After' : 'Not promoted', optimization.candidate),
  ];
}

function drawPanelDag({ nodes, intervals, criticalPath }: Panel): Drawing {
  return drawDag(
    nodes.map(({ name, agent, after }, to) => ({
      title: name,
      subtitle: agent,
      isHighlighted: criticalPath.has(to),
      after: after.map((from) => ({
        from,
        isHighlighted:
          criticalPath.has(from) && criticalPath.has(to) && intervals[from]!.endMs === intervals[to]!.startMs,
      })),
    })),
  );
}

function renderGanttChart({ nodes, intervals, criticalPath, hasLatencies }: Panel, maxDurationMs: number): Content {
  const scale = CHART.width / Math.max(1, maxDurationMs);
  return nodes.map(({ name }, i) => {
    const { startMs, endMs } = intervals[i]!;
    const [x, y, width] = [CHART.left + startMs * scale, i * CHART.row, (endMs - startMs) * scale];
    return [
      renderLabel(CHART.left - 8, y + 12, truncateLabel(name), { anchor: 'end' }),
      renderRectangle(x, y, width, CHART.row - 6, criticalPath.has(i)),
      hasLatencies &&
        renderLabel(x + width + 6, y + 12, formatDuration(endMs - startMs, true), { anchor: 'start', size: 11 }),
    ];
  });
}

/** Each panel's DAG and Gantt chart, on one time scale, with the critical path highlighted. */
export function renderSvg(panels: Panel[]): Html {
  const maxDurationMs = Math.max(...panels.map(({ intervals }) => intervals.at(-1)!.endMs));
  let [top, maxWidth] = [0, CHART.left + CHART.width + 60];
  const parts = panels.map((panel) => {
    const { body, width, height } = drawPanelDag(panel);
    const title = renderLabel(0, top + 14, panel.title, { anchor: 'start', size: 15, weight: 700 });
    const part = markup`${title}<g transform="translate(0 ${top + 30})">${body}</g><g transform="translate(0 ${top + height + 48})">${renderGanttChart(panel, maxDurationMs)}</g>`;
    top += height + 68 + panel.nodes.length * CHART.row;
    maxWidth = Math.max(maxWidth, width);
    return part;
  });
  return renderSvgDocument({ body: markup`${parts}`, width: maxWidth, height: top - 20 });
}

/** Markdown with a Mermaid flowchart and Gantt chart for each panel. The schema allows no quote or markup in a name. */
export function renderMermaid(panels: Panel[]): string {
  const wrapInCodeFence = (lines: string[]): string => `\`\`\`mermaid\n${lines.join('\n  ')}\n\`\`\`\n`;
  return panels
    .map(({ title, nodes, intervals, criticalPath }) => {
      const flowchart = [
        'flowchart LR',
        `classDef critical fill:${COLORS.highlightFill},stroke:${COLORS.highlight}`,
        ...nodes.map(({ name, agent }, i) => `n${i}["${name}: ${agent}"]${criticalPath.has(i) ? ':::critical' : ''}`),
        ...nodes.flatMap(({ after }, i) => after.map((input) => `n${input} --> n${i}`)),
      ];
      // The number keeps a node called "title" or "section" from being read as a keyword.
      const bars = nodes.map(
        ({ name }, i) =>
          `${i + 1}. ${name} :${criticalPath.has(i) ? 'crit, ' : ''}n${i}, ${intervals[i]!.startMs}, ${intervals[i]!.endMs - intervals[i]!.startMs}ms`,
      );
      return `## ${title}\n\n${wrapInCodeFence(flowchart)}\n${wrapInCodeFence(['gantt', 'dateFormat x', 'axisFormat %S.%L', ...bars])}`;
    })
    .join('\n');
}
