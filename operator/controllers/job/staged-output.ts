import { createReconcilingState, type ResourceState } from '../../api/conditions.ts';
import { GROUP } from '../../api/v1alpha1/fields.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { ANNOTATIONS } from '../../kube/cluster.ts';

/** Holds the digest that is staged, so that a user's edit of `spec.source` also ends the staging. */
export const STAGED_ANNOTATION = `${GROUP}/staged`;

/** Returns the state of an output that must not be Ready before its run's other outputs are written. */
export function getStagedState({ metadata, spec }: Resource<'DataTable'>): ResourceState | undefined {
  const { [STAGED_ANNOTATION]: digest, [ANNOTATIONS.publisher]: job } = metadata.annotations ?? {};
  if (!digest || digest !== spec.source?.stored?.digest) return undefined;
  return createReconcilingState(
    'Publishing',
    `The table becomes Ready when AgentJob "${job}" has written all of its outputs. To use it without them, remove the annotation ${STAGED_ANNOTATION}.`,
  );
}
