import { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { Subtask } from '../../agents/subtask.ts';
import { buildNodeMessages, type NodeOutput, runNodes } from '../../agents/workflow/dag.ts';
import { ApwaError } from '../../api/errors.ts';
import type { Controls, RunSpec } from '../../api/internal/run.ts';
import { subtaskTemplateSpec } from '../../api/v1alpha1/template.ts';
import {
  computeGraphNodeKey,
  computeRequestKey,
  computeScorerKey,
  getCachePartition,
} from '../../engine/cache/keys.ts';
import { createEmptyCounts } from '../../engine/pipeline/node.ts';
import type { SubtaskResult } from '../../engine/resolver.ts';
import type { RunContext } from '../../engine/run-context.ts';
import type { TokensAndCost } from '../../limits/budget.ts';
import { countMessageBytes } from '../../llm/messages.ts';
import { sum } from '../statistics.ts';
import { computeGraphKey, computeNodeIdentities, type Graph } from './graph.ts';
import { countAffordableRequests, type PreparedOptimization } from './plan.ts';

export interface Trial {
  /** From 0 to 1. */
  score: number;
  /** The tokens that the query would use with no cache hits. */
  tokens: number;
}

/** Runs graphs on questions, identified by index: first the search questions, then the held-out ones. */
export interface GraphExecutor {
  /** Returns a trial per graph and question. Requests that graphs have in common are made once. */
  scoreGraphs(graphs: Graph[], questions: number[]): Promise<Trial[][]>;
  /** Returns each node's uncached latency in milliseconds, per graph and question. Null if a node has no latency. */
  timeGraphs(graphs: Graph[], questions: number[]): Promise<(number[] | null)[][]>;
  /** The number of requests made so far, and the number that the remaining budget covers. Stored in the checkpoint. */
  getRequestCounts(): { made: number; left: number };
  /** The number of requests needed to score one response. */
  readonly scoringRequestCount: number;
  setStage(stage: string): void;
}

export function range(from: number, to: number): number[] {
  return Array.from({ length: Math.max(0, to - from) }, (_, i) => from + i);
}

// Timed queries have a low concurrency, so that the optimization's own load does not inflate their latency.
const TIMING_CONCURRENCY = 4;

/** A restarted run replays the optimization from the start on these results. The field names are stored. */
export interface OptimizerCheckpoint {
  version: 1;
  results: Record<string, unknown>;
  /** The request counts after each `GraphExecutor` operation. */
  readings: ReturnType<GraphExecutor['getRequestCounts']>[];
  /** The total spend at the last entry of `readings`. */
  paid: TokensAndCost & { calls: number };
}

export function createEmptyCheckpoint(): OptimizerCheckpoint {
  return { version: 1, results: {}, readings: [], paid: { calls: 0, tokens: 0, cost: 0 } };
}

export interface GraphExecutorHost {
  spec: RunSpec;
  context: RunContext;
  getControls(): Controls;
  checkpoint: OptimizerCheckpoint;
  saveCheckpoint(): Promise<void>;
}

interface NodeResult extends NodeOutput {
  tokens: number;
  ms?: number;
}

class NodeFailedError extends ApwaError {}

/** Runs graphs through the engine, which caches, rate-limits, budgets and commits their requests. */
export class EngineGraphExecutor implements GraphExecutor {
  readonly scoringRequestCount: number;
  readonly counts = createEmptyCounts();
  stage = 'Prepare';
  readonly #host: GraphExecutorHost;
  readonly #prepared: PreparedOptimization;
  readonly #agents: Map<string, { system: string; template: CompiledTemplate }>;
  /** The engine does not cache failures, and hundreds of graphs can contain the same request. */
  readonly #failures = new Map<string, SubtaskResult>();
  #operationCount = 0;
  #lastSpend: TokensAndCost;
  #unrecordedRequestCount = 0;

  constructor(host: GraphExecutorHost, prepared: PreparedOptimization) {
    this.#host = host;
    this.#prepared = prepared;
    this.#lastSpend = this.#getSpend();
    this.scoringRequestCount = Number(Boolean(prepared.scorer.template));
    const { agents, model: defaultModel, retries, timeout } = host.spec.graph!;
    this.#agents = new Map(
      agents.map(({ name, system, model = defaultModel }) => {
        const template = subtaskTemplateSpec.parse({ model, prompt: '{{ query }}', retries, timeout });
        return [name, { system, template: new CompiledTemplate(name, template, host.spec) }];
      }),
    );
  }

  async open(): Promise<void> {
    const templates = [...this.#agents.values().map(({ template }) => template), this.#prepared.scorer.template];
    for (const template of templates) if (template) await this.#host.context.resolver.prepare(template);
  }

  setStage(stage: string): void {
    this.stage = stage;
  }

  getRequestCounts(): ReturnType<GraphExecutor['getRequestCounts']> {
    return (this.#host.checkpoint.readings[this.#operationCount] ??= this.#measureRequestCounts());
  }

  #getSpend(): TokensAndCost {
    const { usage, unconfirmed } = this.#host.context.getSpend();
    return { tokens: usage.inputTokens + usage.outputTokens + unconfirmed.tokens, cost: usage.cost + unconfirmed.cost };
  }

  /** Uses this run's mean spend per request, including retries and scoring, to compute the remaining request count. */
  #measureRequestCounts(): ReturnType<GraphExecutor['getRequestCounts']> {
    const { paid } = this.#host.checkpoint;
    const [spent, before] = [this.#getSpend(), this.#lastSpend];
    paid.calls += this.#unrecordedRequestCount;
    paid.tokens += spent.tokens - before.tokens;
    paid.cost += spent.cost - before.cost;
    [this.#lastSpend, this.#unrecordedRequestCount] = [spent, 0];
    const { estimated, worstCase } = this.#prepared.requestCost;
    const meanCost = paid.tokens ? { tokens: paid.tokens / paid.calls, cost: paid.cost / paid.calls } : estimated;
    return {
      made: paid.calls,
      left: countAffordableRequests(this.#host.getControls(), spent, { estimated: meanCost, worstCase }),
    };
  }

  /** Returns the checkpoint's result for `label`, or runs `compute` and saves its result. */
  async #withCheckpoint<T>(label: unknown[], compute: () => Promise<T>): Promise<T> {
    const { results, readings } = this.#host.checkpoint;
    const key = computeRequestKey(label);
    if (!(key in results)) {
      // Later readings exist only if the replay has diverged from the checkpoint, and would overstate the budget left.
      readings.splice(this.#operationCount + 1);
      results[key] = await compute();
      await this.#host.saveCheckpoint();
    }
    return results[key] as T;
  }

  async scoreGraphs(graphs: Graph[], questions: number[]): Promise<Trial[][]> {
    const trials = await this.#withCheckpoint(['score', graphs.map(computeGraphKey), questions], () =>
      Promise.all(graphs.map((graph) => Promise.all(questions.map((question) => this.#runTrial(graph, question))))),
    );
    this.#operationCount++;
    return trials.map((graphTrials) => graphTrials.map(([score, tokens]) => ({ score, tokens })));
  }

  async #runTrial(graph: Graph, questionIndex: number): Promise<[score: number, tokens: number]> {
    const { scorer, questions } = this.#prepared;
    const nodeResults = await this.#runGraph(graph, questionIndex);
    if (nodeResults instanceof NodeFailedError) return [0, 0];
    const score = await scorer.scoreResponse(questions[questionIndex]!, nodeResults.at(-1)!.text, async (scope) => {
      const subtask = scorer.template!.renderSubtask(scope);
      const result = await this.#resolveSubtask(scorer.template!, subtask, computeScorerKey(subtask));
      return 'failure' in result ? undefined : result.text;
    });
    return [score, sum(nodeResults.map(({ tokens }) => tokens))];
  }

  async timeGraphs(graphs: Graph[], questions: number[]): Promise<(number[] | null)[][]> {
    const { job, id } = this.#host.spec;
    const times = graphs.map(() => questions.map((): number[] | null => null));
    const failures: NodeFailedError[] = [];
    const pendingQuestions = questions.entries();
    const timePendingQuestions = async (): Promise<void> => {
      for (const [q, question] of pendingQuestions)
        // Rotate the order of the graphs, because a server's prompt cache favors the later ones.
        for (const g of range(0, graphs.length).map((offset) => (offset + q) % graphs.length)) {
          const label = ['time', job, id, computeGraphKey(graphs[g]!), question];
          times[g]![q] = await this.#withCheckpoint(label, async () => {
            const nodeResults = await this.#runGraph(graphs[g]!, question, label);
            if (nodeResults instanceof NodeFailedError) failures.push(nodeResults);
            // After a restart, committed responses come from the cache and have no latency.
            else if (nodeResults.every(({ ms }) => ms !== undefined)) return nodeResults.map(({ ms }) => ms!);
            return null;
          });
        }
    };
    await Promise.all(range(0, TIMING_CONCURRENCY).map(timePendingQuestions));
    this.#operationCount++;
    if (failures.length > TIMING_CONCURRENCY && failures.length === graphs.length * questions.length) {
      const { reason, message } = failures[0]!;
      throw new ApwaError(reason, `The graph failed on each of ${questions.length} questions. ${message}`);
    }
    return times;
  }

  /** `cacheSalt` is added to the request keys, so that no cached response is reused. */
  async #runGraph(graph: Graph, question: number, cacheSalt?: unknown): Promise<NodeResult[] | NodeFailedError> {
    const ids = computeNodeIdentities(graph);
    const conversation = [{ role: 'user' as const, content: this.#prepared.questions[question]!.query }];
    const { executors } = this.#prepared.plan;
    return runNodes<NodeResult>(graph, { executors }, async (node, inputs) => {
      const { system, template } = this.#agents.get(node.agent)!;
      const messages = buildNodeMessages(system, conversation, inputs);
      // With nondeterministic sampling, two nodes with the same messages get separate responses, as they do in
      // serving.
      const sampleId = cacheSalt || !template.isDeterministic ? ids[graph.indexOf(node)] : undefined;
      const result = await this.#resolveSubtask(
        template,
        { kind: 'prompt', template: template.template, messages },
        computeGraphNodeKey(messages, sampleId, cacheSalt),
      );
      if ('failure' in result) throw new NodeFailedError(result.failure.reason, result.failure.message);
      return {
        agent: node.agent,
        text: result.text,
        tokens: result.tokens.input + result.tokens.output,
        ms: result.ms,
      };
    }).catch((error: unknown) => {
      if (error instanceof NodeFailedError) return error;
      throw error;
    });
  }

  async #resolveSubtask(template: CompiledTemplate, subtask: Subtask, key: string): Promise<SubtaskResult> {
    const { counts } = this;
    counts.total = ++counts.expanded;
    counts.pending++;
    const request = {
      template,
      step: 'optimize',
      rank: 0,
      key,
      subtask,
      bytes: countMessageBytes(subtask.messages),
    };
    const cachedFailure = this.#failures.get(getCachePartition(template) + key);
    const result = cachedFailure ?? (await this.#host.context.resolver.resolve(request));
    if (!cachedFailure && !result.reused) this.#unrecordedRequestCount++;
    counts.pending--;
    counts['failure' in result ? 'failed' : 'succeeded']++;
    if ('failure' in result) this.#failures.set(getCachePartition(template) + key, result);
    if (result.reused) counts.reused++;
    return result;
  }
}
