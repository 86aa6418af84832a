import { getStepKind, type Step } from '../api/v1alpha1/job.ts';
import type { Progress, Usage } from '../api/v1alpha1/status.ts';
import { formatCost, formatInteger, formatSeconds } from '../common/text.ts';
import { readRunRows } from '../engine/error-sample.ts';
import { listStepInputs } from '../engine/snapshot.ts';
import type { PlannerCheckpoint, Round } from '../planner/checkpoint.ts';
import { keys } from '../store/keys.ts';
import { readRecord } from '../store/record.ts';
import {
  buildPath,
  type Content,
  type DashboardSource,
  type Html,
  markup,
  type Page,
  renderCard,
  renderFigures,
  renderHeadline,
  renderLink,
  renderPreformatted,
  renderProgressBar,
  renderTable,
} from './components.ts';
import { listFailureGroups } from './failure-pages.ts';
import { type Box, drawDag, renderSvgDocument } from './graph-drawing.ts';

async function renderStepGraph(steps: Step[], counts: (Progress['steps'][number] | undefined)[]): Promise<Html> {
  const inputsByStep = await Promise.all(steps.map((step) => listStepInputs(step).catch(() => [])));
  const names = steps.map(({ name }) => name.toLowerCase());
  const inputs = [...new Set(inputsByStep.flat())].filter((name) => !names.includes(name));
  const boxes = steps.map((step, i): Box => {
    const { name, template, groupBy, forEach } = step;
    const kind = !template ? getStepKind(step) : groupBy ? 'per group' : forEach ? 'per row' : 'once';
    const after = inputsByStep[i]!.map((input) => ({ from: [...names, ...inputs].indexOf(input) }));
    return {
      title: name,
      subtitle: counts[i]?.total ? `${kind} · ${formatInteger(counts[i].total)}` : kind,
      isHighlighted: Boolean(counts[i]?.failed),
      after,
    };
  });
  return renderSvgDocument(drawDag([...boxes, ...inputs.map((title) => ({ title, subtitle: 'table', after: [] }))]));
}

function renderRound({ number, turns, report, trial, verdict, outcome }: Round): Html {
  const renderField = (name: string, text: string | undefined): Content =>
    text && markup`<p><b>${name}</b> ${text}</p>`;
  const turnElements = turns.map(({ thought, uses }) => [
    renderField('Manager', thought),
    uses.map(
      (use) =>
        markup`<details><summary><code>${use.tool}</code></summary>${renderPreformatted(use.arguments)}${renderPreformatted(use.result)}</details>`,
    ),
  ]);
  return markup`<h3>${number ? `Round ${number}` : 'The stored plan of an earlier run'}</h3>${turnElements}${renderField('Done', report?.done)}${renderField('Next', report?.next)}${renderField('Blocked', report?.blocked)}${
    trial && markup`<details><summary>Trial</summary>${renderPreformatted(trial)}</details>`
  }${renderField('Validation', verdict && [verdict.approved ? 'Passed.' : 'Rejected.', ...verdict.problems].join(' '))}${renderField('Outcome', outcome)}`;
}

function renderUsage(
  { usage, unconfirmed, reused, retries, secondsLeft, projected }: Progress,
  budget: { tokens?: number; cost?: number } = {},
): Html {
  const formatLimit = (limit: number | undefined, format: (n: number) => string): string =>
    limit === undefined ? '' : ` of ${format(limit)}`;
  return renderFigures([
    ['Calls', formatInteger(usage.calls)],
    ['Tokens', formatInteger(usage.inputTokens + usage.outputTokens) + formatLimit(budget.tokens, formatInteger)],
    ['Cost', formatCost(usage.cost) + formatLimit(budget.cost, formatCost)],
    ['Unconfirmed tokens', unconfirmed.tokens ? `up to ${formatInteger(unconfirmed.tokens)}` : undefined],
    ['Unconfirmed cost', unconfirmed.cost ? `up to ${formatCost(unconfirmed.cost)}` : undefined],
    ['Reused', formatInteger(reused)],
    ['Retries', formatInteger(retries)],
    ['Time left', secondsLeft === undefined ? undefined : formatSeconds(secondsLeft)],
    ['Projected cost', projected && formatCost(projected.cost)],
  ]);
}

const USAGE_HEADINGS = ['Calls', 'Input tokens', 'Output tokens', 'Cost'];

function listUsageCells({ calls, inputTokens, outputTokens, cost }: Usage): Content[] {
  return [calls, inputTokens, outputTokens, formatCost(cost)];
}

/** `steps` are the entries of `progress.steps`, under the names to show. */
function renderUsageBreakdown({ models, manager, otherUsage }: Progress, steps: Progress['steps']): Content {
  if (!models?.length) return undefined;
  const stepRows = [
    ...steps,
    { name: 'Planning', usage: manager?.usage },
    { name: 'Other', usage: otherUsage },
  ].flatMap(({ name, usage }) => (usage?.calls ? [[name, ...listUsageCells(usage)]] : []));
  const modelRows = models.map(({ name = 'Unknown', usage, unconfirmed }) => [
    name,
    ...listUsageCells(usage),
    unconfirmed.tokens,
    formatCost(unconfirmed.cost),
  ]);
  return renderCard(
    'Usage',
    renderTable(['Step', ...USAGE_HEADINGS], stepRows),
    renderTable(['Model', ...USAGE_HEADINGS, 'Unconfirmed tokens', 'Unconfirmed cost'], modelRows),
  );
}

export async function buildJobPage(source: DashboardSource, name: string): Promise<Page> {
  const job = await source.find('AgentJob', name);
  const { run, progress } = job.status ?? {};
  const [{ result, steps: rowsByStep }, checkpoint] = await Promise.all([
    readRunRows(source.store, name, run),
    run ? readRecord<PlannerCheckpoint>(source.store, keys.run(name, run, 'manager')) : undefined,
  ]);
  const steps = checkpoint?.plan.steps ?? job.spec.steps;
  // A planned job's status identifies steps by index, and those match `steps` only while it runs the whole plan.
  const counts = steps.map((step, i) =>
    checkpoint
      ? progress?.steps.length === steps.length
        ? progress.steps[i]
        : undefined
      : progress?.steps.find((stepProgress) => stepProgress.name === step.name),
  );
  const namedSteps = (progress?.steps ?? []).map((step) => ({
    ...step,
    name: steps[counts.indexOf(step)]?.name ?? step.name,
  }));
  const stepRows = steps.map((step, i) => [
    step.name,
    counts[i] && step.template && renderProgressBar(counts[i]),
    counts[i]?.failed,
    counts[i]?.reused,
    counts[i]?.skipped,
  ]);
  const failures = (await listFailureGroups(source, rowsByStep)).map(({ step, reason, message, rowIndexes }) => [
    renderLink(buildPath('jobs', name, 'failures', step, reason), reason),
    step,
    rowIndexes.length,
    message,
  ]);
  const outputs = Object.entries(result?.outputs ?? {}).map(([output, { table: rows, violations = [] }]) => [
    result!.publish ? renderLink(buildPath('tables', output), output) : output,
    rows?.rows,
    violations.map(({ message }) => message).join('; ') || (result!.publish ? 'Published' : 'Not published'),
  ]);
  return {
    breadcrumbs: [[name]],
    live: true,
    body: [
      renderHeadline(job),
      progress && renderUsage(progress, job.spec.budget),
      failures.length > 0 &&
        renderCard(
          result ? 'Failures' : 'The first failures',
          renderTable(['Reason', 'Step', 'Rows', 'Message'], failures),
        ),
      job.spec.task && renderCard('Task', renderPreformatted(job.spec.task.prompt)),
      steps.length > 0 &&
        renderCard(
          'Steps',
          await renderStepGraph(steps, counts),
          renderTable(['Step', 'Progress', 'Failed', 'Reused', 'Skipped'], stepRows),
        ),
      progress && renderUsageBreakdown(progress, namedSteps),
      outputs.length > 0 && renderCard('Outputs', renderTable(['Table', 'Rows', 'State'], outputs)),
      checkpoint && renderCard("The manager's rounds", checkpoint.rounds.map(renderRound)),
    ],
  };
}
