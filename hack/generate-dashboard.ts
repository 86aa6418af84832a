const rate = (metric: string, by: string = ''): string =>
  `sum${by && ` by (${by})`}(rate(${metric}[$__rate_interval]))`;
const quantile = (share: number, metric: string, by: string = 'le'): string =>
  `histogram_quantile(${share}, ${rate(`${metric}_bucket`, by)})`;

/** Title, unit and a query for each legend. */
type Panel = [string, string, Record<string, string>];

const FIGURES: Panel[] = [
  [
    'Spend in this range',
    'none',
    {
      spend: 'sum(increase(apwa_model_cost_total[$__range]))',
      unconfirmed: 'sum(increase(apwa_model_unconfirmed_cost_total[$__range]))',
    },
  ],
  ['Subtasks left', 'short', { left: 'sum(apwa_subtasks_remaining)' }],
  ['Jobs in progress', 'short', { jobs: 'sum(apwa_objects{kind="AgentJob",state="Reconciling"}) or vector(0)' }],
  ['Stalled or failed', 'short', { objects: 'sum(apwa_objects{state=~"Stalled|Failed"}) or vector(0)' }],
];
const CHARTS: Panel[] = [
  [
    'Model calls',
    'reqps',
    {
      accepted: rate('apwa_model_calls_total'),
      retried: rate('apwa_model_retries_total'),
      throttled: rate('apwa_model_throttled_total'),
    },
  ],
  [
    'Time of a call',
    's',
    { p50: quantile(0.5, 'apwa_model_call_duration_seconds'), p95: quantile(0.95, 'apwa_model_call_duration_seconds') },
  ],
  ['Tokens per second', 'short', { '{{type}}': rate('apwa_model_tokens_total', 'type') }],
  [
    'Spend per hour',
    'none',
    {
      spend: `3600 * ${rate('apwa_model_cost_total')}`,
      unconfirmed: `3600 * ${rate('apwa_model_unconfirmed_cost_total')}`,
    },
  ],
  [
    'Spend per hour by Model',
    'none',
    {
      '{{namespace}}/{{model}} ({{source}})': `3600 * ${rate('apwa_model_cost_total', 'namespace, model, source')} > 0`,
      '{{namespace}}/{{model}} (unconfirmed)': `3600 * ${rate('apwa_model_unconfirmed_cost_total', 'namespace, model')} > 0`,
    },
  ],
  [
    'Tokens per second by Model',
    'short',
    { '{{namespace}}/{{model}}': `${rate('apwa_model_tokens_total', 'namespace, model')} > 0` },
  ],
  [
    'Model budget used',
    'percentunit',
    { '{{namespace}}/{{model}} ({{unit}})': 'apwa_model_budget_used / apwa_model_budget_limit' },
  ],
  [
    'Graph queries',
    'reqps',
    {
      '{{namespace}}/{{graph}} ({{outcome}})': `${rate('apwa_graph_requests_total', 'namespace, graph, outcome')} > 0`,
    },
  ],
  [
    'Time of a graph query, p95',
    's',
    { '{{namespace}}/{{graph}}': quantile(0.95, 'apwa_graph_request_duration_seconds', 'le, namespace, graph') },
  ],
  ['Spend per hour by namespace', 'none', { '{{namespace}}': `3600 * ${rate('apwa_model_cost_total', 'namespace')}` }],
  ['Subtasks', 'ops', { '{{outcome}}': rate('apwa_subtasks_total', 'outcome') }],
  ['Jobs', 'short', { '{{state}}': 'sum by (state)(apwa_objects{kind="AgentJob"})' }],
  ['Time of a reconcile, p95', 's', { '{{kind}}': quantile(0.95, 'apwa_reconcile_duration_seconds', 'le, kind') }],
  ['Objects that wait for a reconcile', 'short', { waiting: 'sum(apwa_queue_depth)' }],
];

/** Grafana's grid is 24 wide. */
function grid(panels: Panel[], type: string, { w, h, top }: { w: number; h: number; top: number }): object[] {
  return panels.map(([title, unit, queries], i) => ({
    type,
    title,
    gridPos: { w, h, x: (i * w) % 24, y: top + h * Math.floor((i * w) / 24) },
    datasource: { type: 'prometheus', uid: '${datasource}' },
    fieldConfig: { defaults: { unit }, overrides: [] },
    targets: Object.entries(queries).map(([legendFormat, expr], n) => ({ refId: 'ABC'[n], legendFormat, expr })),
  }));
}

export function dashboard(): object {
  const panels = [
    ...grid(FIGURES, 'stat', { w: 6, h: 4, top: 0 }),
    ...grid(CHARTS, 'timeseries', { w: 12, h: 8, top: 4 }),
  ];
  return {
    uid: 'apwa',
    title: 'apwa',
    schemaVersion: 39,
    refresh: '30s',
    time: { from: 'now-6h', to: 'now' },
    templating: { list: [{ name: 'datasource', label: 'Data source', type: 'datasource', query: 'prometheus' }] },
    panels: panels.map((panel, i) => ({ id: i + 1, ...panel })),
  };
}
