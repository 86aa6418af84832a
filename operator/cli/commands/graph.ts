import { computeDagId, getOptimizedDag } from '../../agents/workflow/workflow.ts';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import { APPROVED_PLAN_ANNOTATION } from '../../api/v1alpha1/fields.ts';
import { buildPanels, renderMermaid, renderSvg } from '../../dashboard/graph-drawing.ts';
import { formatManifests } from '../output.ts';
import { openClusterWorkspace, openWorkspace, type TargetFlags } from '../workspace.ts';

export interface DrawFlags extends TargetFlags {
  format: 'svg' | 'mermaid';
}

export async function drawGraph(name: string, flags: DrawFlags): Promise<void> {
  const panels = buildPanels(await (await openWorkspace(flags)).find('WorkflowGraph', name));
  process.stdout.write(flags.format === 'svg' ? `${renderSvg(panels).markup}\n` : renderMermaid(panels));
}

export async function exportGraph(name: string, target: TargetFlags): Promise<void> {
  const { apiVersion, kind, spec, status } = await (await openWorkspace(target)).find('WorkflowGraph', name);
  const dag = getOptimizedDag(spec, status);
  if (!dag)
    throw new ApwaError('NotOptimized', `"${name}" has no optimized graph. ${status?.optimization?.message ?? ''}`);
  process.stdout.write(
    formatManifests([{ apiVersion, kind, metadata: { name }, spec: { ...spec, ...dag, optimize: undefined } }]),
  );
}

export async function approveGraph(name: string, id: string, target: TargetFlags): Promise<void> {
  const workspace = await openClusterWorkspace(target, 'viewer');
  const graph = await workspace.find('WorkflowGraph', name);
  const dag = getOptimizedDag(graph.spec, graph.status);
  if (!dag || computeDagId(dag) !== id)
    throw new ValidationError(
      'NotFound',
      `"${name}" ${dag ? `has the graph ${computeDagId(dag)}` : 'has no graph'} to approve.`,
    );
  await workspace.kube.mergePatch('WorkflowGraph', graph, {
    metadata: { annotations: { [APPROVED_PLAN_ANNOTATION]: id } },
  });
  console.error(`Approved graph ${id}.`);
}
