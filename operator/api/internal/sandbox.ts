import { z } from 'zod';
import type { ErrorInfo } from '../errors.ts';
import type { CapabilitySpec } from '../v1alpha1/capability.ts';
import { objectName } from '../v1alpha1/fields.ts';

export const MAX_SANDBOXES = 256;
export const DEFAULT_SANDBOXES = 16;

/** The port on which a sandbox's bridge listens. */
export const BRIDGE_PORT = 7411;
/** Two operator ports that accept and close a connection. A sandbox's NetworkPolicy allows only `control`. */
export const PROBE_PORTS = { control: 7412, canary: 7413 };

/** A pod's desired sandboxes: Capability names by sandbox id. The id is also the password of the sandbox's bridge. */
export const desiredSandboxes = z.record(z.string().regex(/^[0-9a-f]{32}$/), objectName);
export type DesiredSandboxes = z.output<typeof desiredSandboxes>;

/** `Lost` is not caused by the tools: an eviction, a deadline, or a pod that failed before it started them. */
export type SandboxEndReason = 'Lost' | 'OutOfMemory' | 'OutOfDisk' | 'Exited';

export interface SandboxState {
  /** Set once its containers run. The bridge listens only after the isolation check has passed. */
  address?: string;
  ended?: SandboxEndReason;
}

export interface SandboxStatusList {
  /** The current maximum number of sandboxes. */
  limit: number;
  /** Whether a ResourceQuota is rejecting sandboxes. */
  quotaExceeded: boolean;
  sandboxes: Record<string, SandboxState>;
}

/** The assignment of a Capability's inspector pod. */
export interface Inspection {
  version: 1;
  name: string;
  spec: CapabilitySpec;
}

/** The stored record of a subtask that used tools. Its artifacts are stored under the same key prefix. */
export interface SubtaskRecord {
  version: 1;
  step: string;
  /** The row's cells as truncated JSON. */
  row: string;
  transcript: TranscriptEntry[];
  artifacts: string[];
  failure?: ErrorInfo;
}

export interface TranscriptEntry {
  /** `leader`, a helper's name, or `apwa`. */
  agent: string;
  kind: 'prompt' | 'reply' | 'call' | 'result' | 'note';
  text: string;
}
