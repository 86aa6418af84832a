import { createReadyState, createStalledState } from '../api/conditions.ts';
import type { Kind } from '../api/v1alpha1/kinds.ts';
import { listCapabilities } from '../api/v1alpha1/template.ts';
import { USAGE_INTERVAL_MS } from '../state/run-registry.ts';
import type { Reconciler } from './context.ts';
import { getBlockingState } from './inputs.ts';

/** The operator sends no model request and reads no API key, so a wrong key or model id is reported on the job. */
export const reconcileModel: Reconciler<'Model'> = async (context, model) => {
  const { egressResolver, tenants, runRegistry } = context;
  const { metadata, spec } = model;
  await egressResolver.resolveRoute(metadata.namespace!, spec.proxyURL ?? spec.baseURL, spec.network);
  // A spent budget leaves the Model Ready, because cached responses need no request.
  const state = createReadyState(
    'Valid',
    'Jobs can use this Model. Its endpoint and API key are checked when a job runs.',
  );
  if (!spec.budget) return { state, status: { usage: undefined } };
  const store = await tenants.getStore(metadata.namespace!, metadata.uid!);
  const usage = await runRegistry.flushModelUsage(store, metadata, spec.budget);
  return { state, status: { usage }, requeueMs: USAGE_INTERVAL_MS };
};

/** The operator renders no user template, so a template error is reported on the job, before any model request. */
export const reconcileTemplate: Reconciler<'SubtaskTemplate'> = async ({ cluster }, { metadata, spec }) => {
  const { resources } = cluster;
  const references: [Kind, string[]][] = [
    ['WorkflowGraph', spec.workflowGraph ? [spec.workflowGraph] : []],
    ['Model', [...[spec, ...(spec.helpers ?? [])].flatMap(({ model }) => model ?? []), ...(spec.fallbackModels ?? [])]],
    ['Capability', listCapabilities(spec)],
  ];
  const blockingState = references
    .flatMap(([kind, names]) =>
      names.map((name) => getBlockingState(kind, name, resources[kind].get(metadata.namespace!, name))),
    )
    .find(Boolean);
  if (blockingState) return { state: blockingState };

  const { tool } = spec;
  const toolNames = tool && resources.Capability.get(metadata.namespace!, tool.capability)?.status?.tools;
  if (toolNames && !toolNames.includes(tool.name)) {
    const message = `Capability "${tool.capability}" has no tool "${tool.name}". It has: ${toolNames.join(', ')}.`;
    return { state: createStalledState({ reason: 'ToolNotFound', message }) };
  }
  return { state: createReadyState('Valid', 'Jobs can use this template.') };
};
