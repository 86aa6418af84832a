import type { GraphMeasurement } from '../api/v1alpha1/graph.ts';
import { formatCost, formatInteger, formatSeconds } from '../common/text.ts';
import {
  buildPath,
  type Content,
  type DashboardSource,
  markup,
  type Page,
  renderBadge,
  renderCard,
  renderFigures,
  renderHeadline,
  renderLink,
  renderPreformatted,
  renderProgressBar,
  renderTable,
  truncateCell,
} from './components.ts';
import { buildPanels, renderSvg } from './graph-drawing.ts';

export async function buildOverviewPage(source: DashboardSource): Promise<Page> {
  const [jobs, graphs, tables] = await Promise.all([
    source.list('AgentJob'),
    source.list('WorkflowGraph'),
    source.list('DataTable'),
  ]);
  const jobRows = jobs.map((job) => {
    const { name } = job.metadata;
    const { usage, unconfirmed, failed, secondsLeft } = job.status?.progress ?? {};
    const usageCells = usage ? [usage.inputTokens + usage.outputTokens, formatCost(usage.cost)] : ['', ''];
    return [
      renderLink(buildPath('jobs', name), name),
      renderBadge(job),
      job.status?.progress && renderProgressBar(job.status.progress),
      failed,
      ...usageCells,
      unconfirmed?.cost ? `up to ${formatCost(unconfirmed.cost)}` : '',
      secondsLeft && formatSeconds(secondsLeft),
    ];
  });
  const graphRows = graphs.map((graph) => {
    const { name } = graph.metadata;
    const { before, after } = graph.status?.optimization ?? {};
    return [
      renderLink(buildPath('graphs', name), name),
      renderBadge(graph),
      graph.status?.serving,
      before?.p50Ms,
      after?.p50Ms,
    ];
  });
  const tableRows = tables.map((dataTable) => {
    const { name } = dataTable.metadata;
    const { rows, columns, lineage } = dataTable.status ?? {};
    return [
      renderLink(buildPath('tables', name), name),
      renderBadge(dataTable),
      rows,
      columns?.length,
      lineage?.job ?? lineage?.inputs?.map((input) => input.name).join(', '),
    ];
  });
  return {
    breadcrumbs: [],
    live: true,
    body: [
      renderCard(
        'Jobs',
        renderTable(['Name', 'State', 'Progress', 'Failed', 'Tokens', 'Cost', 'Unconfirmed', 'Time left'], jobRows),
      ),
      graphs.length > 0 &&
        renderCard(
          'Workflow graphs',
          renderTable(['Name', 'State', 'Serving', 'Median before, ms', 'Median after, ms'], graphRows),
        ),
      renderCard('Tables', renderTable(['Name', 'State', 'Rows', 'Columns', 'Lineage'], tableRows)),
    ],
  };
}

const PREVIEW_LIMITS = { rows: 50, columns: 20 };

export async function buildTablePage(source: DashboardSource, name: string): Promise<Page> {
  const dataTable = await source.find('DataTable', name);
  const { digest, lineage } = dataTable.status ?? {};
  const version = digest ? await source.tables.getStoredVersion(digest) : undefined;
  const columns = version?.columns.slice(0, PREVIEW_LIMITS.columns) ?? [];
  const rows: Content[][] = [];
  for await (const batch of version
    ? source.tables.readRows(version, { columns: columns.map((column) => column.name), limit: PREVIEW_LIMITS.rows })
    : []) {
    rows.push(...batch.map((row) => columns.map((column) => truncateCell(row[column.name]))));
  }
  const lineageContent = [
    lineage?.job &&
      markup`<p>Published by ${renderLink(buildPath('jobs', lineage.job), lineage.job)}, run ${lineage.run}.</p>`,
    lineage?.inputs?.map(
      (input) =>
        markup`<p>Derived from ${renderLink(buildPath('tables', input.name), input.name)} <code>${input.digest.slice(0, 19)}</code></p>`,
    ),
    dataTable.spec.derive && renderPreformatted(dataTable.spec.derive.sql),
    !lineage?.job &&
      dataTable.spec.source &&
      markup`<p>Loaded from a source: ${Object.keys(dataTable.spec.source)}.</p>`,
  ];
  return {
    breadcrumbs: [[name]],
    body: [
      renderHeadline(dataTable),
      version &&
        renderFigures([
          ['Rows', formatInteger(version.rows)],
          ['Columns', version.columns.length],
          ['Version', version.digest.slice(7, 19)],
        ]),
      renderCard('Lineage', lineageContent),
      version &&
        renderCard(
          `The first ${rows.length} rows`,
          renderTable(
            columns.map((column) => `${column.name} · ${column.type}`),
            rows,
          ),
        ),
    ],
  };
}

function buildMeasurementRow(
  name: string,
  { score, scoreLow, scoreHigh, p50Ms, p95Ms, tokens }: GraphMeasurement,
): Content[] {
  return [name, `${score.toFixed(2)} (${scoreLow.toFixed(2)} to ${scoreHigh.toFixed(2)})`, p50Ms, p95Ms, tokens];
}

export async function buildGraphPage(source: DashboardSource, name: string): Promise<Page> {
  const graph = await source.find('WorkflowGraph', name);
  const { before, after, edits = [], questions } = graph.status?.optimization ?? {};
  const rows = Object.entries({ Before: before, After: after }).flatMap(([label, measured]) =>
    measured ? [buildMeasurementRow(label, measured)] : [],
  );
  return {
    breadcrumbs: [[name]],
    live: true,
    body: [
      renderHeadline(graph),
      rows.length > 0 &&
        renderCard(
          `On ${questions} held-out questions`,
          renderTable(['', 'Score, with 95% interval', 'Median, ms', 'P95, ms', 'Tokens'], rows),
        ),
      renderCard('Graph, with the critical path highlighted', renderSvg(buildPanels(graph))),
      edits.length > 0 &&
        renderCard(
          'Edits',
          edits.map((edit) => markup`<p>${edit}</p>`),
        ),
    ],
  };
}
