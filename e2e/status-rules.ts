import assert from 'node:assert/strict';
import type { Kind, Resource } from '../operator/api/v1alpha1/kinds.ts';

const MAX_STATUS_BYTES = 16_384;

/** What must hold of every status that the operator writes, whatever the kind and the moment. */
export function checkStatus({ kind, metadata, status }: Resource<Kind>): void {
  const rule = (holds: unknown, text: string): void =>
    assert.ok(holds, `${kind} ${metadata.name}: ${text}\n${JSON.stringify(status)}`);
  rule(status?.observedGeneration !== undefined, 'observedGeneration is always there');
  const { observedGeneration, conditions = [] } = status!;
  if (observedGeneration === -1) return rule(conditions.length === 0, 'an unseen object has no conditions');

  const holds = (type: string): boolean => conditions.some((found) => found.type === type && found.status === 'True');
  rule(observedGeneration! <= metadata.generation!, 'observedGeneration is not ahead');
  rule(
    conditions.some(({ type }) => type === 'Ready'),
    'Ready is always there',
  );
  rule(['Ready', 'Reconciling', 'Stalled'].filter(holds).length === 1, 'exactly one phase holds');
  rule(!holds('Failed') || holds('Stalled'), 'Failed is Stalled');
  rule(kind !== 'AgentJob' || holds('Complete') === holds('Ready'), 'a job is Ready just when it is Complete');
  for (const condition of conditions) {
    rule(condition.observedGeneration === observedGeneration, 'conditions speak of the observed generation');
    rule(/^[A-Z][A-Za-z]+$/.test(condition.reason) && condition.message, 'conditions have a reason and a message');
  }
  rule(JSON.stringify(status).length < MAX_STATUS_BYTES, 'status is small');
  const progress = 'progress' in status! ? status.progress : undefined;
  if (progress) rule(progress.succeeded + progress.failed + progress.pending === progress.expanded, 'counts add up');
}
