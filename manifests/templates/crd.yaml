{{- /*
Not in crds/, which Helm 4 applies over the copy that Koordinator may have installed. A CRD that
someone else made is left alone, and ours outlasts the release, since it holds every Device.
*/}}
{{- $crd := .Files.Get "files/devices.yaml" | fromYaml }}
{{- $served := .Capabilities.APIVersions.Has "scheduling.koordinator.sh/v1alpha1/Device" }}
{{- $live := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live }}
{{- if or (eq $owner .Release.Name) (not (or $served $live)) }}
{{- $kept := dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false,Delete=false"
  "argocd.argoproj.io/compare-options" "IgnoreExtraneous" }}
{{- $_ := set $crd.metadata "annotations" $kept }}
{{ toYaml $crd }}
{{- end }}
