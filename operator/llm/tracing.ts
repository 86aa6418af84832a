import { SpanKind, SpanStatusCode, type Tracer } from '@opentelemetry/api';
import { getPublicErrorInfo } from '../api/errors.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import type { Completion } from './messages.ts';

let tracer: Tracer | undefined;
let flush: (() => Promise<void>) | undefined;

export function setTracer(newTracer: Tracer, flushSpans: () => Promise<void>): void {
  tracer = newTracer;
  flush = flushSpans;
}

/** Exports the pending spans. Call it before process.exit. */
export async function flushTraces(): Promise<void> {
  await flush?.();
}

/** Records one request in the GenAI semantic conventions. A span never has a prompt, response or provider's error text. */
export function traceRequest(
  { baseURL, model, protocol }: ModelSpec,
  completion: Promise<Completion>,
): Promise<Completion> {
  if (!tracer) return completion;
  const operation = protocol === 'Embeddings' ? 'embeddings' : 'chat';
  const attributes = {
    'gen_ai.operation.name': operation,
    'gen_ai.provider.name': protocol === 'AnthropicMessages' ? 'anthropic' : 'openai',
    'gen_ai.request.model': model,
    'server.address': new URL(baseURL).hostname,
  };
  const span = tracer.startSpan(`${operation} ${model}`, { kind: SpanKind.CLIENT, attributes });
  completion.then(
    ({ tokens, truncated, toolCalls }) =>
      span
        .setAttributes({
          'gen_ai.usage.input_tokens': tokens?.input,
          'gen_ai.usage.output_tokens': tokens?.output,
          'gen_ai.response.finish_reasons': [truncated ? 'length' : toolCalls.length ? 'tool_calls' : 'stop'],
        })
        .end(),
    (error: unknown) =>
      span.setAttribute('error.type', getPublicErrorInfo(error).reason).setStatus({ code: SpanStatusCode.ERROR }).end(),
  );
  return completion;
}
