import type { Saving } from '../api/v1alpha1/status.ts';
import { formatCost, formatInteger } from '../common/text.ts';
import type { Estimate } from '../engine/estimate/dry-run.ts';
import { SUGGESTED_ROWS_PER_REQUEST } from '../engine/estimate/savings.ts';
import type { StepEstimate } from '../engine/estimate/step-estimate.ts';
import { countFailed, summarizeFailures } from '../engine/pipeline/error-rows.ts';
import { getImages, type Message } from '../llm/messages.ts';
import { formatBound, formatUsage } from '../local/format.ts';
import { indentAndSanitize } from './output.ts';

const MAX_SHOWN_CHARACTERS = 1500;

function formatMessage(message: Message): string {
  const { role, content } = message;
  const images = (getImages(message) ?? []).map(({ width, height }) => `[image ${width} x ${height}] `).join('');
  const text = content as string;
  const omittedCount = text.length - MAX_SHOWN_CHARACTERS;
  const excerpt =
    omittedCount > 0
      ? `${text.slice(0, MAX_SHOWN_CHARACTERS)} [and ${formatInteger(omittedCount)} more characters]`
      : text;
  return `    ${role}: ${images}${indentAndSanitize(excerpt, 6)}`;
}

const SAVING_SUBJECTS: Record<Saving['feature'], { applied: string; possible: string }> = {
  Packing: { applied: 'Packing', possible: `rowsPerRequest: ${SUGGESTED_ROWS_PER_REQUEST} (packing)` },
  PromptCaching: { applied: 'Prompt caching', possible: 'Prompt caching' },
  ServiceTier: { applied: 'The service tier', possible: 'serviceTier: Batch, if the provider has a batch API,' },
  CheaperPlan: { applied: 'The cheaper plan', possible: 'The cheapest plan of optimize, if it passes its test,' },
};

function formatSaving({ feature, applied, tokens, cost }: Saving): string {
  const amounts = [
    { amount: cost, text: `cost ${formatCost(Math.abs(cost))}` },
    { amount: tokens, text: `${formatInteger(Math.abs(tokens))} tokens` },
  ];
  const formatClause = (verb: string, sign: number): string[] => {
    const texts = amounts.filter(({ amount }) => Math.sign(amount) === sign).map(({ text }) => text);
    return texts.length ? [`${applied ? `${verb}s` : `would ${verb}`} ${texts.join(' and ')}`] : [];
  };
  const subject = SAVING_SUBJECTS[feature][applied ? 'applied' : 'possible'];
  return `  ${subject} ${[...formatClause('save', 1), ...formatClause('add', -1)].join(', but ')}.`;
}

export function formatSavings(savings: Saving[]): string[] {
  return savings.length ? ['Savings, each with the other settings unchanged:', ...savings.map(formatSaving)] : [];
}

function formatPackSize({ packSize }: StepEstimate): string[] {
  if (!packSize) return [];
  const { configured, expected } = packSize;
  if (expected === configured) return [`  Packs of ${expected} rows. The prompts below are those of single rows.`];
  const cause = "the Model's max_tokens, contextWindow or tokensPerMinute, or the rows' size or images";
  return [`  Only ${expected} of ${configured} rows fit in a request, because of ${cause}.`];
}

function formatPlans({ plan, candidates }: StepEstimate): string[] {
  if (plan) return [`  This assumes plan ${plan}, which has passed its test, and leaves out its audit.`];
  if (!candidates.length) return [];
  return [
    '  This assumes the reference. Without the cost of the test, a cheaper plan that passes would use:',
    ...candidates.map(({ name, usage }) => `    ${name}: ${formatUsage(usage)}`),
  ];
}

function formatStep(step: StepEstimate): string[] {
  const { name, estimatedUsage, reused, prompts } = step;
  return [
    `Step ${name}: ${formatUsage(estimatedUsage)}; ${formatInteger(reused)} reused`,
    ...formatPackSize(step),
    ...formatPlans(step),
    ...prompts.flatMap((messages, index) => [`  Prompt ${index + 1}`, ...messages.map(formatMessage)]),
    '',
  ];
}

export function formatEstimate(job: string, estimate: Estimate): string {
  const { steps, estimatedUsage, failures } = estimate;
  const reused = steps.reduce((sum, step) => sum + step.reused, 0);
  const unpricedModels = new Set(steps.flatMap(({ unpricedModel }) => unpricedModel ?? []));
  return [
    ...steps.flatMap(formatStep),
    `AgentJob ${job}, estimated: ${formatUsage(estimatedUsage)}; ${formatInteger(reused)} reused`,
    formatBound(estimate),
    ...formatSavings(estimate.savings),
    ...(estimatedUsage.cost
      ? [...unpricedModels].map((model) => `Costs leave out Model "${model}", which has no pricing.`)
      : []),
    ...(failures.length ? [`${countFailed(failures)} would fail. ${summarizeFailures(failures)}`] : []),
    ...(steps.some((step) => step.estimatedUsage.calls && !step.isMeasured)
      ? [
          'The estimate assumes that each response is as long as its prompt, unless its schema fixes the length.' +
            (steps.length > 1 ? ' Later steps see <placeholders>, so their figures are rough.' : '') +
            ' --sample measures it.',
        ]
      : []),
  ].join('\n');
}
