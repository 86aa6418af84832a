import type { RunSpec } from '../api/internal/run.ts';
import { API_VERSION } from '../api/v1alpha1/fields.ts';
import type { Contract, Output, Step } from '../api/v1alpha1/job.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import type { SubtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import { computeFingerprint } from '../common/json.ts';
import { listOutputs } from '../engine/snapshot.ts';

export const PATTERNS = ['data-parallel', 'task-parallel', 'replicated', 'hierarchical', 'single-call'] as const;

export interface Preset extends Partial<
  Pick<SubtaskTemplateSpec, 'system' | 'model' | 'capabilities' | 'helpers' | 'maxTurns'>
> {
  name: string;
}

/** The planner's plan. Its steps and templates have the same schemas as those in a user's manifests. */
export interface Plan {
  strategy?: { pattern: (typeof PATTERNS)[number]; partition: string; stages: string[] };
  steps: Step[];
  templates: Record<string, SubtaskTemplateSpec>;
  presets: Preset[];
  /** By output name. */
  sources: Record<string, { from: string; columns?: string[] }>;
  /** By output name, for the outputs that have no contract from the user. */
  contracts: Record<string, Contract>;
}

export function createEmptyPlan(): Plan {
  return { steps: [], templates: {}, presets: [], sources: {}, contracts: {} };
}

export function getUserContract({ contract }: Output): Contract | undefined {
  return contract && Object.keys(contract).length ? contract : undefined;
}

/** The outputs that have a source. The user's `columns` and `contract` override the planner's. */
export function listPlanOutputs(spec: Pick<RunSpec, 'outputs'>, { sources, contracts }: Plan): Output[] {
  return spec.outputs
    .filter(({ name }) => Object.hasOwn(sources, name))
    .map((output) => ({
      ...output,
      from: sources[output.name]!.from,
      columns: output.columns ?? sources[output.name]!.columns,
      contract: getUserContract(output) ?? contracts[output.name],
    }));
}

/** The id with which a user approves a plan. It hashes every field that determines what is run and published. */
export function computePlanId({ steps, templates, sources, contracts }: Plan): string {
  return computeFingerprint([steps, templates, sources, contracts], 10);
}

/** Converts `plan` to manifests with declared steps. The job keeps its name, and therefore its outputs. */
export function buildPlanManifests({ metadata, spec }: Resource<'AgentJob'>, plan: Plan): object[] {
  const buildTemplateName = (step: string): string => `${metadata.name.slice(0, 200)}-${step.replaceAll('_', '-')}`;
  const { task: _task, sample: _sample, ...jobSpec } = spec;
  return [
    ...Object.entries(plan.templates).map(([step, template]) => ({
      apiVersion: API_VERSION,
      kind: 'SubtaskTemplate',
      metadata: { name: buildTemplateName(step) },
      spec: template,
    })),
    {
      apiVersion: API_VERSION,
      kind: 'AgentJob',
      metadata: { name: metadata.name },
      spec: {
        ...jobSpec,
        steps: plan.steps.map((step) => ({
          ...step,
          template: step.template && buildTemplateName(step.template),
          combineTemplate: step.combineTemplate && buildTemplateName(step.combineTemplate),
        })),
        outputs: listPlanOutputs({ outputs: listOutputs(metadata.name, spec) }, plan),
      },
    },
  ];
}
