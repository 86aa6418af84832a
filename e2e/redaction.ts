import { createResource } from './harness.ts';

/** The one-step job that most cluster tests run: `tickets` in, `clean-tickets` out. */
export function createTickets(count: number): { id: string; text: string }[] {
  return Array.from({ length: count }, (_, i) => ({ id: String(i).padStart(4, '0'), text: `Ticket <${i}> is open.` }));
}

export const createTicketTable = (count: number): object =>
  createResource('DataTable', 'tickets', { source: { inline: createTickets(count) } });

export function createTemplate(spec: object = {}): object {
  const schema = { type: 'object', required: ['redacted'], properties: { redacted: { type: 'string' } } };
  return createResource('SubtaskTemplate', 'redact', {
    model: 'small',
    prompt: '{{ text }}',
    output: { schema },
    ...spec,
  });
}

export function createJob(spec: object = {}, name: string = 'redact'): object {
  return createResource('AgentJob', name, {
    steps: [{ name: 'clean', template: 'redact', forEach: 'tickets' }],
    outputs: [{ name: 'clean-tickets', columns: ['id', 'redacted'], contract: { rowsMatch: 'tickets' } }],
    ...spec,
  });
}

export function createSecret(name: string, stringData: Record<string, string>): object {
  return { apiVersion: 'v1', kind: 'Secret', metadata: { name }, stringData };
}
