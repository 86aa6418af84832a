import { z } from 'zod';
import {
  count,
  duration,
  objectName,
  positiveInteger,
  reason,
  requireExactlyOne,
  requireUniqueNames,
  secretKeyRef,
  stepName,
  withRules,
} from './fields.ts';
import { budget } from './job.ts';
import { baseStatus, progress } from './status.ts';

const MAX_NODES = 32;
const liquidText = z.string().min(1).max(16_384);
const after = z.array(stepName).max(MAX_NODES);

const agent = z.strictObject({
  name: stepName.describe("The agent's name, which nodes refer to."),
  system: z.string().min(1).max(65_536).describe("The agent's system prompt, as plain text."),
  model: objectName.optional().describe("The agent's Model. Default: spec.model."),
});
export type GraphAgent = z.output<typeof agent>;

const node = z.strictObject({
  name: stepName.describe("The node's name, which other nodes list in `after`."),
  agent: stepName.describe('The agent that the node runs.'),
  after: after.optional().describe('The nodes whose outputs this node receives, in addition to the query.'),
  pinned: z
    .boolean()
    .optional()
    .describe('Optimization keeps this node, and keeps its order relative to the other pinned nodes.'),
});

const exit = z.strictObject({
  agent: stepName.describe('The agent that generates the final output.'),
  after: after.optional().describe('The nodes whose outputs the exit receives. Default: the nodes with no successor.'),
});

/** The part of a graph that optimization changes. */
export const dag = z.object({
  nodes: z.array(node).describe('The nodes before the exit.'),
  exit: exit.describe('The final node.'),
});
export type Dag = z.output<typeof dag>;

const score = withRules(
  z.strictObject({
    match: z
      .enum(['exact', 'number', 'choice', 'contains', 'f1'])
      .optional()
      .describe(
        'Compare with `expected`: the whole text, the last number, the chosen letter, a substring, or token F1.',
      ),
    judge: objectName.optional().describe('A Model that judges whether the output agrees with `expected`.'),
    template: objectName
      .optional()
      .describe('A SubtaskTemplate, such as a tool call, that receives the row and `response`.'),
    expected: liquidText.optional().describe("The expected output, a Liquid template over the row's columns."),
    pass: liquidText
      .optional()
      .describe("With `template`: a Liquid condition over the row and `output`, the template's output."),
  }),
  requireExactlyOne('match', 'judge', 'template'),
  {
    cel: 'has(self.template) ? has(self.pass) : has(self.expected)',
    isSatisfied: ({ template, pass, expected }) => (template ? pass : expected) !== undefined,
    message: 'template needs pass; match and judge need expected',
  },
);
export type Score = z.output<typeof score>;

const optimize = z.strictObject({
  table: objectName.describe('The DataTable of questions.'),
  query: liquidText.describe("The query, a Liquid template over the row's columns."),
  score: score.describe('How each output is scored.'),
  budget: budget
    .omit({ subtasks: true })
    .describe('The maximum spend of one optimization. It determines the size of the search.'),
  generate: z.boolean().default(false).describe('Generate the workflow from the agents. Requires an empty `nodes`.'),
  maxQualityDrop: z
    .number()
    .min(0.001)
    .max(0.5)
    .default(0.02)
    .describe('The score loss that the final test must rule out. A significantly worse graph never passes.'),
  promotion: z
    .enum(['Automatic', 'Approval', 'Never'])
    .default('Automatic')
    .describe('When a graph that passed the test is served. Never always serves the original.'),
  runId: z.string().max(63).optional().describe('Change it to start a new optimization. Cached responses are reused.'),
});

const serve = z.strictObject({
  replicas: count.max(64).default(1).describe('The number of serving pods. With 0 there is no endpoint.'),
  apiKeySecretRef: secretKeyRef
    .omit({ optional: true })
    .optional()
    .describe('The API key that clients must send. Default: a generated key.'),
  anonymous: z.boolean().default(false).describe('Accept requests without an API key.'),
  concurrency: positiveInteger
    .max(10_000)
    .default(64)
    .describe('The maximum concurrent queries per pod. The same number may be queued; further queries get HTTP 429.'),
  clientNamespaces: z.array(objectName).max(32).default([]).describe('Other namespaces whose pods may connect.'),
  tls: z
    .strictObject({ secretName: objectName.describe('A Secret with the keys tls.crt and tls.key, in PEM.') })
    .optional()
    .describe('Also serve HTTPS, at status.tlsURL. A renewed certificate is loaded without a restart.'),
});

export const workflowGraphSpec = withRules(
  z.strictObject({
    model: objectName.describe('The default Model of the agents.'),
    agents: withRules(z.array(agent).min(1).max(MAX_NODES), requireUniqueNames()).describe(
      'The agents that nodes can run.',
    ),
    nodes: withRules(z.array(node).max(MAX_NODES), requireUniqueNames())
      .default([])
      .describe('The nodes that run before the exit.'),
    exit: exit.describe("The final node, which generates the graph's output."),
    executors: positiveInteger
      .optional()
      .describe('The maximum concurrent model requests of one query. Default: no limit.'),
    retries: count.max(20).default(2).describe('The maximum retries after a failed model request.'),
    timeout: duration.default('10m').describe('The timeout of one model request.'),
    serve: serve.prefault({}).describe('The OpenAI-compatible endpoint.'),
    optimize: optimize.optional().describe('Search for a faster graph. Without it, the graph is served as written.'),
  }),
  {
    cel: '!has(self.optimize) || !self.optimize.generate || size(self.nodes) == 0',
    isSatisfied: ({ optimize, nodes }) => !optimize?.generate || nodes.length === 0,
    message: 'optimize.generate needs a graph without nodes',
  },
);
export type WorkflowGraphSpec = z.output<typeof workflowGraphSpec>;

const measured = z.object({
  score: z.number().describe('The mean score on the held-out questions.'),
  scoreLow: z.number().describe("The lower bound of the score's 95% confidence interval."),
  scoreHigh: z.number().describe("The upper bound of the score's 95% confidence interval."),
  p50Ms: count.describe('The median query latency, in milliseconds.'),
  p95Ms: count.describe('The 95th percentile of query latency, in milliseconds.'),
  tokens: count.describe('The mean token count of a query.'),
});
export type GraphMeasurement = z.output<typeof measured>;

export const optimization = z.object({
  outcome: z
    .enum(['Passed', 'Inconclusive', 'NoGain'])
    .describe('Whether the best candidate ruled out the loss, was not significantly worse, and was measurably faster.'),
  message: z.string().describe('A description of the outcome, with its statistical bound.'),
  original: dag.describe('The graph that the search started from: the one in the spec, or a generated chain.'),
  candidate: dag.optional().describe('The best graph that was tested.'),
  edits: z.array(z.string()).describe('The edits that transform the original into the candidate.'),
  questions: count.describe('The number of held-out questions in the final test.'),
  lossBound: z.number().optional().describe('The test rules out a score loss larger than this value.'),
  before: measured.optional().describe('The measurements of the original.'),
  after: measured.optional().describe('The measurements of the candidate.'),
  latenciesMs: z.record(z.string(), count).describe("Each agent's 95th percentile latency, in milliseconds."),
});
export type Optimization = z.output<typeof optimization>;

export const workflowGraphStatus = baseStatus.extend({
  url: z.string().optional().describe('The base URL for an OpenAI client.'),
  tlsURL: z.string().optional().describe('The https base URL, if spec.serve.tls is set.'),
  keySecret: z.string().optional().describe('The Secret with the API key that clients must send.'),
  serving: z.enum(['Original', 'Optimized']).optional().describe('The graph that currently serves queries.'),
  run: z.string().optional().describe('The id of the current optimization.'),
  inputsHash: z
    .string()
    .optional()
    .describe("A hash of the questions, templates and Models in the optimization's snapshot."),
  progress: progress.optional(),
  optimization: optimization.optional().describe('The result of the optimization.'),
  failure: z
    .object({ reason, message: z.string().describe('What happened and what to do next.') })
    .optional()
    .describe('Why the optimization failed.'),
});
export type WorkflowGraphStatus = z.output<typeof workflowGraphStatus>;

/** Everything that is needed to execute a query. */
export interface Workflow
  extends Dag, Pick<WorkflowGraphSpec, 'model' | 'agents' | 'executors' | 'retries' | 'timeout'> {
  /** Each agent's latency, which prioritizes nodes when more are ready than `executors` allows. */
  latenciesMs?: Record<string, number>;
}
