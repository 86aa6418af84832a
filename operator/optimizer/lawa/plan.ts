import { sortTopologically } from '../../agents/workflow/dag.ts';
import { ValidationError } from '../../api/errors.ts';
import type { Controls, RunSpec } from '../../api/internal/run.ts';
import type { WorkflowGraphSpec } from '../../api/v1alpha1/graph.ts';
import type { Usage } from '../../api/v1alpha1/status.ts';
import { BYTES_PER_TOKEN, estimateTokens } from '../../common/text.ts';
import { computeRequestKey } from '../../engine/cache/keys.ts';
import { addTokens, computeCost, createEmptyUsage, roundCost, type TokensAndCost } from '../../limits/budget.ts';
import { countMessageBytes, DEFAULT_MAX_OUTPUT_TOKENS, getMaxOutputTokens } from '../../llm/messages.ts';
import type { Tables } from '../../tables/tables.ts';
import { type Question, Scorer } from '../scorer.ts';
import { computeMinQuestionCount, computeSampleSize, mean } from '../statistics.ts';
import { buildChain, type Graph } from './graph.ts';

const MIN_SEARCH = 10;
/** The search gets half of the questions up to `BASE_SEARCH`, or `SEARCH_FRACTION` of them if that is more. */
const BASE_SEARCH = 200;
const SEARCH_FRACTION = 0.25;
const MAX_TIMED = 24;
/** The maximum fraction of the budget that is reserved for the final test, unless its minimum size needs more. */
export const TEST_BUDGET_FRACTION = 0.5;
/** The assumed fraction of questions on which two equally good graphs score differently, until it is measured. */
const TYPICAL_DISCORDANCE = 0.1;
/** The search's request limit, in runs of the whole graph on every search question. */
const SEARCH_PASSES = { written: 15, generated: 24 };

/** The parameters of an optimization, fixed before any request. */
export interface SearchPlan {
  /** The written graph, or a chain of every agent if one is to be generated. */
  start: Graph;
  generate: boolean;
  pinned: Set<string>;
  executors?: number;
  margin: number;
  /** The question count for each purpose. Timed questions are a subset of the others. */
  questions: { search: number; heldOut: number; minHeldOut: number; timed: number };
  /** The maximum number of requests in the search, regardless of the budget. */
  maxSearchRequests: number;
}

/**
 * The maximum question count for each purpose. A smaller `margin` needs more questions; beyond these they only add
 * cost.
 */
export function getQuestionLimits(margin: number): { search: number; heldOut: number } {
  const clamp = (count: number, min: number, max: number): number => Math.min(max, Math.max(min, Math.round(count)));
  return { search: clamp(20 / margin, BASE_SEARCH, 1000), heldOut: clamp(2 / margin ** 2, 1000, 5000) };
}

/** The number of distinct questions of which `buildSearchPlan` holds out `heldOut`, or as many as its limit allows. */
export function computeTableSize(heldOut: number, margin: number): number {
  const limits = getQuestionLimits(margin);
  const count = Math.min(heldOut, limits.heldOut);
  const proportional = Math.ceil((count * SEARCH_FRACTION) / (1 - SEARCH_FRACTION));
  return count + Math.min(limits.search, Math.max(MIN_SEARCH, Math.min(BASE_SEARCH, count), proportional));
}

export function buildSearchPlan(spec: WorkflowGraphSpec, questions: number): SearchPlan {
  const { generate, maxQualityDrop: margin, table } = spec.optimize!;
  const written = sortTopologically(spec, spec.agents);
  const nonExitAgents = spec.agents.map(({ name }) => name).filter((name) => name !== spec.exit.agent);
  const start = generate ? buildChain(nonExitAgents, spec.exit.agent) : written;
  if (start.length === 1) {
    const advice = generate ? "Add agents besides the exit's." : 'Add nodes, or set optimize.generate.';
    throw new ValidationError('InvalidGraph', `The graph is a single call, so there is nothing to optimize. ${advice}`);
  }

  const minHeldOut = computeMinQuestionCount(margin);
  if (questions < minHeldOut + MIN_SEARCH) {
    const recommendedCount = computeTableSize(computeSampleSize(TYPICAL_DISCORDANCE, margin), margin);
    throw new ValidationError(
      'TooFewQuestions',
      `DataTable "${table}" has ${questions} different questions. Ruling out a loss of ${margin} takes at least ${minHeldOut + MIN_SEARCH}, and about ${recommendedCount} are recommended. Add questions or raise optimize.maxQualityDrop.`,
    );
  }
  const limits = getQuestionLimits(margin);
  const search = Math.min(
    limits.search,
    questions - minHeldOut,
    Math.max(Math.min(BASE_SEARCH, Math.floor(questions / 2)), Math.floor(questions * SEARCH_FRACTION)),
  );
  const heldOut = Math.min(limits.heldOut, questions - search);
  return {
    start,
    generate,
    pinned: new Set(spec.nodes.filter(({ pinned }) => pinned).map(({ name }) => name)),
    executors: spec.executors,
    margin,
    questions: { search, heldOut, minHeldOut, timed: Math.min(MAX_TIMED, search, heldOut) },
    maxSearchRequests: SEARCH_PASSES[generate ? 'generated' : 'written'] * search * start.length,
  };
}

/** Counts the requests of a final test of `start` against one graph of the same size. */
export function countTestRequests({ start, questions }: SearchPlan, heldOut: number, scoringCalls: number): number {
  return 2 * (heldOut * (start.length + scoringCalls) + questions.timed * start.length);
}

const ASSUMED_OUTPUT_TOKENS = 200;
const MAX_ROWS = 100_000;
/** A safety factor on the mean request cost. Costs vary, and a request that exceeds the budget would stall the run. */
const COST_SAFETY_FACTOR = 1.15;
/** The number of graph runs that calibration and the smallest search need together. */
const MIN_GRAPH_RUNS = 40;

export interface PreparedOptimization {
  plan: SearchPlan;
  scorer: Scorer;
  questions: Question[];
  /** The mean usage per request, and the maximum that the engine may reserve for one. */
  requestCost: { estimated: TokensAndCost; worstCase: TokensAndCost };
  usage: Usage;
  lines: string[];
}

/**
 * Selects questions by hash, independent of row order. Duplicate queries are dropped, so none is both searched and
 * held out.
 */
async function readQuestions(spec: RunSpec, scorer: Scorer, tables: Tables): Promise<Question[]> {
  const name = spec.graph!.optimize!.table;
  const table = spec.tables[name]!;
  const columns = table.columns.map((column) => column.name);
  scorer.checkColumns(columns, name);
  const limits = getQuestionLimits(spec.graph!.optimize!.maxQualityDrop);
  let selected = new Map<string, Question>();
  let rowNumber = 0;
  const selectedColumns = scorer.columns.length ? scorer.columns : undefined;
  for await (const rows of tables.readRows(table, { columns: selectedColumns, limit: MAX_ROWS })) {
    for (const row of rows) {
      const question = scorer.buildQuestion(row, ++rowNumber);
      selected.getOrInsert(computeRequestKey(question.query), question);
    }
    selected = new Map([...selected].sort(([a], [b]) => (a < b ? -1 : 1)).slice(0, limits.search + limits.heldOut));
  }
  return [...selected.values()];
}

/** Returns the number of requests that the remaining budget covers. */
export function countAffordableRequests(
  { budget = {} }: Controls,
  spent: TokensAndCost,
  { estimated, worstCase }: PreparedOptimization['requestCost'],
): number {
  const affordableCount = (['tokens', 'cost'] as const).map((measure) => {
    const remaining = (budget[measure] ?? Infinity) - spent[measure] - worstCase[measure];
    return estimated[measure] ? remaining / (COST_SAFETY_FACTOR * estimated[measure]) : Infinity;
  });
  return Math.max(0, Math.floor(Math.min(...affordableCount, Number.MAX_SAFE_INTEGER)));
}

/** Validates the optimization and computes its sizes and estimate, before any request. */
export async function prepareOptimization(
  spec: RunSpec,
  controls: Controls,
  tables: Tables,
): Promise<PreparedOptimization> {
  const graph = spec.graph!;
  const scorer = new Scorer(spec);
  const questions = await readQuestions(spec, scorer, tables);
  const plan = buildSearchPlan(graph, questions.length);

  const queryTokenCounts = questions.map(({ query }) => estimateTokens(query));
  const requests = plan.start.map(({ agent: name, after }) => {
    const { system, model = graph.model } = graph.agents.find((agent) => agent.name === name)!;
    return { model, fixedTokens: estimateTokens(system), inputCount: Math.max(1, after.length) };
  });
  if (scorer.template?.model) {
    const { messages } = scorer.template.renderSubtask(scorer.buildScope(questions[0]!, ''));
    requests.push({
      model: scorer.template.model,
      fixedTokens: countMessageBytes(messages) / BYTES_PER_TOKEN,
      inputCount: 1,
    });
  }
  const runUsage = createEmptyUsage();
  const worstCase = { tokens: 0, cost: 0 };
  for (const { model, fixedTokens, inputCount } of requests) {
    const { pricing } = controls.models[model]!;
    const maxOutputTokens = getMaxOutputTokens(spec.models[model]!) ?? DEFAULT_MAX_OUTPUT_TOKENS;
    const output = Math.min(maxOutputTokens, ASSUMED_OUTPUT_TOKENS);
    addTokens(
      runUsage,
      { input: fixedTokens + mean(queryTokenCounts) + inputCount * output, output, cached: 0 },
      pricing,
    );
    // The engine reserves one token per prompt byte, plus `maxOutputTokens`.
    const input = BYTES_PER_TOKEN * (fixedTokens + Math.max(...queryTokenCounts) + plan.start.length * output);
    worstCase.tokens = Math.max(worstCase.tokens, input + maxOutputTokens);
    worstCase.cost = Math.max(worstCase.cost, computeCost({ input, output: maxOutputTokens, cached: 0 }, pricing));
  }
  const estimated = {
    tokens: (runUsage.inputTokens + runUsage.outputTokens) / requests.length,
    cost: runUsage.cost / requests.length,
  };
  const requestCost = { estimated, worstCase };

  const { search, heldOut, minHeldOut, timed } = plan.questions;
  const scoringCalls = Number(Boolean(scorer.template));
  const affordableCount = countAffordableRequests(controls, { tokens: 0, cost: 0 }, requestCost);
  const minRequestCount = countTestRequests(plan, minHeldOut, scoringCalls) + MIN_GRAPH_RUNS * requests.length;
  const testRequestCount = countTestRequests(plan, heldOut, scoringCalls);
  const fullRequestCount = timed * plan.start.length + plan.maxSearchRequests + testRequestCount;
  const formatBudget = (count: number): string => {
    const [tokens, cost] = [
      COST_SAFETY_FACTOR * count * estimated.tokens + worstCase.tokens,
      COST_SAFETY_FACTOR * count * estimated.cost + worstCase.cost,
    ];
    // Add 5% before rounding, so that the printed value is sufficient.
    const roundUp = (amount: number): number => Number((amount * 1.05).toPrecision(2));
    return `${roundUp(tokens)} tokens${cost ? ` or a cost of ${roundUp(cost)}` : ''}`;
  };
  if (affordableCount < minRequestCount) {
    const message = `optimize.budget cannot pay for the final test. The minimum is about ${formatBudget(minRequestCount)}, and a full search takes about ${formatBudget(fullRequestCount)}.`;
    throw new ValidationError('BudgetTooSmall', message);
  }

  const requestCount = Math.min(affordableCount, fullRequestCount);
  const scaleUsage = (amount: number): number => (amount * requestCount) / requests.length;
  const usage = {
    calls: requestCount,
    inputTokens: Math.round(scaleUsage(runUsage.inputTokens)),
    outputTokens: Math.round(scaleUsage(runUsage.outputTokens)),
    cost: roundCost(scaleUsage(runUsage.cost)),
  };
  const requiredCount = computeSampleSize(TYPICAL_DISCORDANCE, plan.margin);
  const tableSize = computeTableSize(requiredCount, plan.margin);
  const requiredRequestCount = Math.min(
    fullRequestCount,
    countTestRequests(plan, requiredCount, scoringCalls) / TEST_BUDGET_FRACTION,
  );
  const remedies = [
    ...(heldOut < requiredCount && questions.length < tableSize
      ? [`extend optimize.table to ${tableSize} different questions`]
      : []),
    ...(affordableCount < requiredRequestCount
      ? [`raise optimize.budget to ${formatBudget(requiredRequestCount)}`]
      : []),
  ];
  const lines = [
    `Questions: ${search} for the search, and ${heldOut} held out for the final test.`,
    ...(remedies.length
      ? [
          `Ruling out a loss of ${plan.margin} typically takes ${requiredCount} held-out questions. To make Inconclusive less likely, ${remedies.join(' and ')}, or raise optimize.maxQualityDrop.`,
        ]
      : []),
    `About ${requestCount} calls, if the search does not converge early and responses take ${ASSUMED_OUTPUT_TOKENS} tokens or the Model's max_tokens. This is an estimate: only optimize.budget bounds the spend.`,
    ...(affordableCount < fullRequestCount
      ? [`The budget limits the search and the final test. In full they take about ${formatBudget(fullRequestCount)}.`]
      : []),
  ];
  return { plan, scorer, questions, requestCost, usage, lines };
}
