import type { ErrorInfo } from './errors.ts';
import type { Reason } from './reasons.ts';
import type { Condition } from './v1alpha1/status.ts';

const PHASES = ['Ready', 'Reconciling', 'Stalled'] as const;
const MAX_MESSAGE_LENGTH = 2000;

/** An object is in exactly one phase, so Reconciling and Stalled are never both True. */
export interface ResourceState extends ErrorInfo {
  phase: (typeof PHASES)[number];
  /** Additional True conditions, by type. */
  extraConditions?: Record<string, ErrorInfo>;
}

export const createReadyState = (reason: Reason, message: string): ResourceState => ({
  phase: 'Ready',
  reason,
  message,
});
export const createReconcilingState = (reason: Reason, message: string): ResourceState => ({
  phase: 'Reconciling',
  reason,
  message,
});
export const createStalledState = ({ reason, message }: ErrorInfo): ResourceState => ({
  phase: 'Stalled',
  reason,
  message,
});

export function createCompleteState({ reason, message }: ErrorInfo): ResourceState {
  return { ...createReadyState(reason, message), extraConditions: { Complete: { reason, message } } };
}

export function createFailedState({ reason, message }: ErrorInfo): ResourceState {
  return { ...createStalledState({ reason, message }), extraConditions: { Failed: { reason, message } } };
}

/** Ready is always present. Every other condition is present only while it is True, as kstatus recommends. */
export function buildConditions(
  state: ResourceState,
  generation: number,
  previousConditions: Condition[] = [],
): Condition[] {
  const infoByType: Record<string, ErrorInfo> = { Ready: state, [state.phase]: state, ...state.extraConditions };
  return Object.entries(infoByType).map(([type, { reason, message }]) => {
    const status = type === 'Ready' && state.phase !== 'Ready' ? 'False' : 'True';
    const unchanged = previousConditions.find((condition) => condition.type === type && condition.status === status);
    return {
      type,
      status,
      reason,
      message: message.slice(0, MAX_MESSAGE_LENGTH),
      observedGeneration: generation,
      lastTransitionTime: unchanged?.lastTransitionTime ?? new Date().toISOString().replace(/\.\d+/, ''),
    };
  });
}

interface ObjectWithConditions {
  metadata: { generation?: number };
  status?: { conditions?: Condition[] };
}

/** Returns the last written state, even if it describes an earlier generation. */
export function getLastState({ status }: ObjectWithConditions): ResourceState | undefined {
  const phaseCondition = status?.conditions?.find(
    ({ type, status }) => status === 'True' && PHASES.some((phase) => phase === type),
  );
  return (
    phaseCondition && {
      phase: phaseCondition.type as ResourceState['phase'],
      reason: phaseCondition.reason as Reason,
      message: phaseCondition.message,
    }
  );
}

/** Returns the state of the current generation, or undefined if the operator has not observed it. */
export function getCurrentState(object: ObjectWithConditions): ResourceState | undefined {
  const isObserved = object.status?.conditions?.[0]?.observedGeneration === object.metadata.generation;
  return isObserved ? getLastState(object) : undefined;
}
