import type { Step } from '../../api/v1alpha1/job.ts';
import type { PipelineNode } from '../pipeline/node.ts';
import type { Pipeline } from '../pipeline/pipeline.ts';
import type { TemplateStep } from '../pipeline/template-step.ts';
import { listStepInputs } from '../snapshot.ts';

/** The names of the upstream steps whose results determine each property of a step, transitively. */
export interface StepDependencies {
  subtaskCount: string[];
  /** For a step without a template, its input rows. */
  prompts: string[];
}

interface RowDependencies {
  rowCount: string[];
  columns: Map<string, string[]>;
}

function mergeNames(...lists: string[][]): string[] {
  return [...new Set(lists.flat())];
}

/** Computes each step's dependencies on upstream results, column by column. */
export async function traceDependencies(steps: Step[], pipeline: Pipeline): Promise<Map<string, StepDependencies>> {
  const byStep = new Map<string, StepDependencies>();
  const byNode = new Map<PipelineNode, RowDependencies>();
  const getRowDependencies = (node: PipelineNode): RowDependencies =>
    byNode.get(node) ?? { rowCount: [], columns: new Map() };
  const getAllDependencies = (node: PipelineNode): string[] => {
    const { rowCount, columns } = getRowDependencies(node);
    return mergeNames(rowCount, ...columns.values());
  };

  for (const step of steps) {
    const node = pipeline.getNode(step.name);
    if (!step.template) {
      const inputNames = await listStepInputs(step);
      // A name that is not an earlier step is a table, also if this step has the same name.
      const inputs = [...byNode.keys()].filter(({ name }) => inputNames.includes(name.toLowerCase()));
      const prompts = mergeNames(...inputs.map(getAllDependencies));
      const allDependencies = [...prompts, step.name];
      byStep.set(step.name, { subtaskCount: [], prompts });
      // A column is assumed to pass through if an input has its name. No bound depends on this: `rowCount` lists every
      // step.
      const inputColumns = new Map(inputs.flatMap((input) => [...getRowDependencies(input).columns]));
      byNode.set(node, {
        rowCount: allDependencies,
        columns: new Map(node.columns.map(({ name }) => [name, inputColumns.get(name) ?? allDependencies])),
      });
      continue;
    }
    const { input, template } = (node as TemplateStep).setup;
    const { rowCount, columns } = getRowDependencies(input);
    const getColumnDependencies = (name: string): string[] =>
      step.groupBy && name === 'rows' ? getAllDependencies(input) : (columns.get(name) ?? []);
    const subtaskCount = mergeNames(rowCount, ...(step.groupBy ?? []).map(getColumnDependencies));
    const prompts = mergeNames(...template.listVariableNames().map(getColumnDependencies));
    const responseDependencies = [...prompts, step.name];
    const passthroughNames = [
      ...(step.groupBy ?? input.columns.map(({ name }) => name)),
      ...(step.replicas ? ['replica'] : []),
    ];
    byStep.set(step.name, { subtaskCount, prompts });
    byNode.set(node, {
      rowCount: step.explode ? mergeNames(subtaskCount, responseDependencies) : subtaskCount,
      columns: new Map(
        node.columns.map(({ name }) => [
          name,
          passthroughNames.includes(name) ? getColumnDependencies(name) : responseDependencies,
        ]),
      ),
    });
  }
  return byStep;
}
