import { OTLPTraceExporter } from '@opentelemetry/exporter-trace-otlp-http';
import { resourceFromAttributes } from '@opentelemetry/resources';
import { BatchSpanProcessor, TracerProvider } from '@opentelemetry/sdk-trace';
import { setTracer } from './tracing.ts';

/** Runs `operation` with a span for each model request, exported as the OTEL_* environment variables specify. */
export function withTracing<T>(operation: () => Promise<T>): Promise<T> {
  const provider = new TracerProvider({
    resource: resourceFromAttributes({ 'service.name': process.env.OTEL_SERVICE_NAME ?? 'apwa' }),
    spanProcessors: [new BatchSpanProcessor({ exporter: new OTLPTraceExporter() })],
  });
  const flush = (): Promise<void> => provider.shutdown().catch(() => undefined);
  setTracer(provider.getTracer('apwa'), flush);
  return operation().finally(flush);
}
