import type { z } from 'zod';
import { capabilitySpec, capabilityStatus } from './capability.ts';
import { workflowGraphSpec, workflowGraphStatus } from './graph.ts';
import { agentJobSpec, agentJobStatus } from './job.ts';
import { modelSpec, modelStatus } from './model.ts';
import { baseStatus } from './status.ts';
import { dataTableSpec, dataTableStatus } from './table.ts';
import { subtaskTemplateSpec } from './template.ts';

export const KINDS = {
  Model: { plural: 'models', spec: modelSpec, status: modelStatus },
  DataTable: { plural: 'datatables', spec: dataTableSpec, status: dataTableStatus },
  SubtaskTemplate: { plural: 'subtasktemplates', spec: subtaskTemplateSpec, status: baseStatus },
  Capability: { plural: 'capabilities', spec: capabilitySpec, status: capabilityStatus },
  AgentJob: { plural: 'agentjobs', spec: agentJobSpec, status: agentJobStatus },
  WorkflowGraph: { plural: 'workflowgraphs', spec: workflowGraphSpec, status: workflowGraphStatus },
} as const;

export type Kind = keyof typeof KINDS;
export type SpecOf<K extends Kind> = z.output<(typeof KINDS)[K]['spec']>;
export type StatusOf<K extends Kind> = z.output<(typeof KINDS)[K]['status']>;

export interface Metadata {
  name: string;
  namespace?: string;
  uid?: string;
  generation?: number;
  resourceVersion?: string;
  creationTimestamp?: string;
  deletionTimestamp?: string;
  finalizers?: string[];
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
}

export interface Resource<K extends Kind> {
  apiVersion: string;
  kind: K;
  metadata: Metadata;
  spec: SpecOf<K>;
  status?: StatusOf<K>;
}
