import { computeGraphHash, getServedWorkflow, listWorkflowModels } from '../agents/workflow/workflow.ts';
import { ValidationError } from '../api/errors.ts';
import type { Controls, RunSpec } from '../api/internal/run.ts';
import { APPROVED_PLAN_ANNOTATION } from '../api/v1alpha1/fields.ts';
import type { WorkflowGraphSpec } from '../api/v1alpha1/graph.ts';
import { type AgentJobSpec, listStepTemplates, type Output, type Step } from '../api/v1alpha1/job.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { listCapabilities } from '../api/v1alpha1/template.ts';
import { computeFingerprint } from '../common/json.ts';
import { getPeriod } from '../limits/model-ledger.ts';
import { listReferencedTables } from '../tables/query-syntax.ts';
import { checkFlexModels } from './flex-executor.ts';

export type Inputs = Pick<RunSpec, 'tables' | 'templates' | 'models' | 'workflows' | 'capabilities'>;

export interface InputNames {
  tables: string[];
  templates: string[];
  models: string[];
  capabilities?: string[];
}

/** The name by which a contract's SQL reads the rows that it checks. */
export const CONTRACT_TABLE_NAME = 'output';

/** SQL names are case-insensitive, and DataTable names are lowercase. */
export function resolveName(name: string, steps: string[]): string {
  return steps.find((step) => step.toLowerCase() === name.toLowerCase()) ?? name.toLowerCase();
}

/** The tables and steps that a step reads, in lower case. */
export async function listStepInputs({ sql, forEach, match, cluster }: Step): Promise<string[]> {
  const names = sql
    ? await listReferencedTables(sql)
    : [forEach, match?.left, match?.right, cluster?.from, cluster?.pairs];
  return names.flatMap((name) => name?.toLowerCase() ?? []);
}

/** A task without `outputs` publishes one table with the job's name. */
export function listOutputs(job: string, { task, outputs }: AgentJobSpec): Output[] {
  return task && !outputs.length ? [{ name: job }] : outputs;
}

/** The DataTables and templates that a job reads. A name means an earlier step if there is one. */
export async function listJobInputs(spec: AgentJobSpec): Promise<InputNames> {
  const stepNames = spec.steps.map(({ name }) => name);
  const tables = new Set(spec.task?.tables);
  for (const [i, step] of spec.steps.entries()) {
    for (const name of (await listStepInputs(step)).map((reference) => resolveName(reference, stepNames))) {
      if (stepNames.indexOf(name) > i) {
        throw new ValidationError(
          'InvalidSteps',
          `Step "${step.name}" reads the later step "${name}". Put that one first.`,
        );
      }
      if (!stepNames.slice(0, i).includes(name)) tables.add(name);
    }
  }
  for (const { name: output, from, contract } of spec.outputs) {
    if (from && !spec.task && !stepNames.includes(from)) {
      throw new ValidationError(
        'InvalidSteps',
        `Output "${output}" is from "${from}". The steps are ${stepNames.join(', ')}.`,
      );
    }
    const checkedTables = await Promise.all((contract?.checks ?? []).map(({ sql }) => listReferencedTables(sql)));
    for (const reference of [...checkedTables.flat(), ...(contract?.rowsMatch ? [contract.rowsMatch] : [])]) {
      const name = resolveName(reference, stepNames);
      if (![CONTRACT_TABLE_NAME, output, ...stepNames].includes(name)) tables.add(name);
    }
  }
  const circularOutput = spec.outputs.find(({ name }) => tables.has(name));
  if (circularOutput)
    throw new ValidationError(
      'InvalidSteps',
      `The job both reads and publishes "${circularOutput.name}". Rename the output.`,
    );
  const models = [
    ...(spec.task ? [spec.task.manager, ...spec.task.models, spec.task.optimize?.judge ?? []] : []),
    ...spec.steps.flatMap(({ optimize }) => [optimize?.models ?? [], optimize?.judge ?? []]),
    ...spec.steps.flatMap(({ optimize }) => optimize?.embeddingModel ?? []),
  ].flat();
  return {
    tables: [...tables],
    models,
    capabilities: spec.task?.capabilities,
    templates: [...new Set(spec.steps.flatMap(listStepTemplates))],
  };
}

export function computeWorkHash({ steps, task, outputs, tolerateFailures, sample, runId }: AgentJobSpec): string {
  return computeFingerprint({ steps, task, outputs, tolerateFailures, sample, runId });
}

/** Limits, prices, keys and network rules do not affect a response, so changing them starts no new run. */
export function computeInputsHash({ tables, templates, models, workflows = {}, capabilities = {} }: Inputs): string {
  const modelIdentities = Object.entries(models).map(
    ([name, { baseURL, model, parameters, structuredOutput, contextWindow, ...rest }]) => {
      const protocol = rest.protocol === 'ChatCompletions' ? undefined : rest.protocol;
      return [name, { baseURL, model, protocol, parameters, structuredOutput, contextWindow }] as const;
    },
  );
  const digests = Object.entries(tables).map(([name, { digest }]) => [name, digest] as const);
  return computeFingerprint([
    Object.fromEntries(digests),
    templates,
    workflows,
    capabilities,
    Object.fromEntries(modelIdentities),
  ]);
}

/** The part of `serviceTier` that is fixed for a run. A sample never uses batches. */
export function getRunTier({ serviceTier, sample }: AgentJobSpec): RunSpec['serviceTier'] {
  return serviceTier === 'Batch' && !sample ? serviceTier : undefined;
}

export function createRunSnapshot(job: string, id: string, spec: AgentJobSpec, inputs: Inputs): RunSpec {
  const { steps, task, tolerateFailures, sample } = spec;
  const outputs = listOutputs(job, spec);
  return {
    version: 1,
    job,
    id,
    steps,
    task,
    outputs,
    tolerateFailures,
    sample,
    serviceTier: getRunTier(spec),
    projectedTier: spec.serviceTier,
    ...inputs,
  };
}

export function buildControls(
  { budget, suspend, serviceTier, task }: Pick<AgentJobSpec, 'budget' | 'suspend' | 'serviceTier' | 'task'>,
  models: Record<string, ModelSpec>,
  approved?: string,
): Controls {
  const entries = Object.entries(models).map(([name, { limits, pricing, budget: modelBudget }]) => {
    const periodStart = modelBudget && getPeriod(modelBudget.period, Date.now()).periodStart;
    return [name, { limits, pricing, budget: modelBudget, periodStart }] as const;
  });
  const unpriced = entries.find(([, { pricing }]) => !pricing);
  if (budget?.cost !== undefined && unpriced) {
    throw new ValidationError('PricesMissing', `budget.cost needs prices. Set spec.pricing on Model "${unpriced[0]}".`);
  }
  const isFlex = serviceTier === 'Flex' || undefined;
  if (isFlex) checkFlexModels(task, models);
  return { budget, suspend, isFlex, approved, models: Object.fromEntries(entries) };
}

/** A hash of the controls that pause or resume a run. */
export function computeControlsHash({ budget, suspend, isFlex, approved, models }: Controls): string {
  const prices = Object.fromEntries(Object.entries(models).map(([name, { pricing }]) => [name, pricing]));
  const modelBudgets = Object.entries(models).flatMap(([name, model]) =>
    model.budget ? [[name, [model.budget, model.periodStart]] as const] : [],
  );
  return computeFingerprint({
    budget,
    suspend,
    isFlex,
    approved,
    prices,
    modelBudgets: modelBudgets.length ? Object.fromEntries(modelBudgets) : undefined,
  });
}

/** The name under which a graph's runs are stored. No AgentJob's name has an underscore. */
export function getGraphJobName(name: string): string {
  return `graph_${name}`;
}

/** The resources that a graph optimization reads. */
export function listGraphInputs(spec: WorkflowGraphSpec): InputNames {
  const { table, score } = spec.optimize!;
  const models = [...listWorkflowModels(spec), ...(score.judge ? [score.judge] : [])];
  return { tables: [table], templates: score.template ? [score.template] : [], models };
}

/** The id is a content hash, so applying the same graph again finds its result and sends no request. */
export function createOptimizationSnapshot(name: string, graph: WorkflowGraphSpec, inputs: Inputs): RunSpec {
  const connectionSettings = Object.values(inputs.models).map(({ apiKeySecretRef, caBundle, proxyURL, headers }) => [
    apiKeySecretRef,
    caBundle,
    proxyURL,
    ...(headers ?? []),
  ]);
  const id = `${computeGraphHash(graph)}-${computeFingerprint([computeInputsHash(inputs), connectionSettings, graph.optimize!.budget], 8)}`;
  return { version: 1, job: getGraphJobName(name), id, steps: [], outputs: [], tolerateFailures: 0, graph, ...inputs };
}

/** Looks up a resource. For a missing one, it throws or records the name and returns undefined. */
export type ResourceLookup = <K extends Kind>(kind: K, name: string) => Resource<K> | undefined;

function collectSpecs<K extends Kind, T>(
  lookUpResource: ResourceLookup,
  kind: K,
  names: string[],
  getSpec: (resource: Resource<K>) => T,
): Record<string, T> {
  const resources = [...new Set(names)].flatMap((name) => lookUpResource(kind, name) ?? []);
  return Object.fromEntries(resources.map((resource) => [resource.metadata.name, getSpec(resource)]));
}

/** Resolves the templates, and the WorkflowGraphs and Models that they reference. */
export function resolveSpecs(names: InputNames, lookUpResource: ResourceLookup): Omit<Inputs, 'tables'> {
  const templates = collectSpecs(lookUpResource, 'SubtaskTemplate', names.templates, ({ spec }) => spec);
  const templateSpecs = Object.values(templates);
  const workflows = collectSpecs(
    lookUpResource,
    'WorkflowGraph',
    templateSpecs.flatMap(({ workflowGraph }) => workflowGraph ?? []),
    ({ metadata, spec, status }) => getServedWorkflow(spec, status, metadata.annotations?.[APPROVED_PLAN_ANNOTATION]),
  );
  const models = [
    ...names.models,
    ...templateSpecs.flatMap((template) => [template, ...(template.helpers ?? [])]).flatMap(({ model }) => model ?? []),
    ...templateSpecs.flatMap(({ fallbackModels }) => fallbackModels ?? []),
    ...Object.values(workflows).flatMap(listWorkflowModels),
  ];
  return { templates, workflows, models: collectSpecs(lookUpResource, 'Model', models, ({ spec }) => spec) };
}

/** The Capabilities that a task lists or a template uses. */
export function listRequiredCapabilities({ capabilities = [] }: InputNames, templates: Inputs['templates']): string[] {
  return [...new Set([...capabilities, ...Object.values(templates).flatMap(listCapabilities)])];
}
